"""The measurements behind single figures of the manual. `commands.py` lists them."""
