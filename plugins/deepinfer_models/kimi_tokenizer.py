"""The rules that Kimi's repositories have as Python code, beside their `tiktoken.model`."""

TOKENIZER_CLASS = "tokenization_kimi.TikTokenTokenizer"
RESERVED_IDS = 258
_UPPER, _LOWER = (
    rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
WORDS = "|".join(
    (
        r"\p{Han}+",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+(?i:'(?:[stmd]|re|ve|ll))?",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*(?i:'(?:[stmd]|re|ve|ll))?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    )
)
