"""Reads the machine code of a compiled kernel."""

import re

PRODUCT = re.compile(r"[HQ]GMMA\S* R\d+, (?:R(\d+))?")
WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)")
WRITE = re.compile(r"(?:@!?U?P\w+ )?(?!BAR|ST)([A-Z][\w.]*) (?:PT?\d?, )?R(\d+)")
WIDTHS = {".128": 4, ".M88.4": 4, ".MT88.4": 4, ".64": 2, ".WIDE": 2, "CS2R": 2}


def overwritten_operands(sass):
    """Return the instructions that write a register which a running product has yet to read.

    The assembler lets that happen in some loops, without a warning. Jumps are not followed.
    """
    found, groups, operands = [], [], set()
    for line in re.findall(r"\*/\s+([^;/]+);", sass):
        if product := PRODUCT.match(line):
            if product[1]:
                operands.update(range(int(product[1]), int(product[1]) + 4))
            if "gsb0" in line:
                groups, operands = [*groups, operands], set()
        elif wait := WAIT.match(line):
            groups = groups[max(len(groups) - int(wait[1]), 0) :]
        elif write := WRITE.match(line):
            width = next((width for part, width in WIDTHS.items() if part in write[1]), 1)
            if operands.union(*groups).intersection(range(int(write[2]), int(write[2]) + width)):
                found.append(line)
    return found
