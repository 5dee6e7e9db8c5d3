from concurrent.futures import ThreadPoolExecutor, wait


class _Punctual(ThreadPoolExecutor):
    def submit(self, *work):
        wait([future := super().submit(*work)])
        return future


def make_stores_punctual(monkeypatch):
    """Each load and save is then over before the next step, however the threads are scheduled."""
    for module in ("connector", "loader"):
        name = f"deepinfer_core.engine.kv_transfer.{module}.ThreadPoolExecutor"
        monkeypatch.setattr(name, _Punctual)
