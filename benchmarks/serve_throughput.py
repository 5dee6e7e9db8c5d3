"""Compare throughput over HTTP, from 64 streaming clients, with that of `LLM.generate`.

python benchmarks/serve_throughput.py [MODEL] [REQUESTS] [ROUNDS]
"""

import asyncio
import json
import random
import subprocess
import sys
import time

import aiohttp

from deepinfer_core import LLM, SamplingParams

CLIENTS, INPUT_TOKENS, OUTPUT_TOKENS = 64, 16, 24
SAMPLING = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0}


async def over_http(url, prompts):
    unsent = iter(prompts)

    async def client(session):
        for prompt in unsent:
            body = {"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}}
            async with session.post(f"{url}/v1/completions", json=body | SAMPLING) as response:
                *_, usage, _ = [line[6:] async for line in response.content if line.strip()]
            assert json.loads(usage)["usage"]["completion_tokens"] == OUTPUT_TOKENS

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", requests=128, rounds=3):
    command = ["serve", f"--model={model}", f"--max-num-seqs={CLIENTS}", "--port=0"]
    command = [sys.executable, "-m", "deepinfer_core", *command]
    tokens = random.Random(0)

    def rate(run, count):
        prompts = [tokens.choices(range(100, 250), k=INPUT_TOKENS) for _ in range(count)]
        start = time.perf_counter()
        run(prompts)
        return count * OUTPUT_TOKENS / (time.perf_counter() - start)

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            with LLM(model, max_num_seqs=CLIENTS) as llm:
                url = next(line.split()[-1] for line in server.stderr if "listening on" in line)
                runs = (
                    lambda prompts: llm.generate(prompts, SamplingParams(**SAMPLING)),
                    lambda prompts: asyncio.run(over_http(url, prompts)),
                )
                for run in runs:
                    rate(run, 1)
                for _ in range(int(rounds)):
                    offline, http = (rate(run, int(requests)) for run in runs)
                    share = f"{http / offline:.0%}"
                    print(f"offline {offline:.0f}, HTTP {http:.0f} tokens/s: {share}", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
