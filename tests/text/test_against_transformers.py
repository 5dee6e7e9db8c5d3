import pytest
from transformers import PreTrainedTokenizerFast

from deepinfer_core.api import Notation, Prompt, RequestError
from deepinfer_core.loader.checkpoint import Checkpoint
from deepinfer_core.text import Markup, ReplyParser, Tokenizer, load_chat_format
from tests.support import GRANITE, SMOLLM2, from_the_hub

TEXTS = ["", " Hello ,  12345 worlds\n\n", "눈🦊é\t<|im_end|><|end_of_text|>x"]
QUESTION = {"role": "user", "content": "Is 2 < 3 in Zürich? <"}
TOOL = {"type": "function", "function": {"name": "less", "description": "a < b, für 'all' & any"}}
TURNS = [{"role": "system", "content": "Be brief."}, QUESTION]
TURNS += [{"role": "assistant", "content": "Yes."}, QUESTION]


@pytest.fixture(scope="module", params=[SMOLLM2, GRANITE])
def loaded(request):
    folder = Checkpoint.open(from_the_hub(request.param)).folder
    tokenizer = Tokenizer.load(folder)
    # This class follows tokenizer.json. AutoTokenizer drops SmolLM2's rule for digits.
    oracle = PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer, load_chat_format(folder, tokenizer), oracle


def test_raw_prompts_and_their_decoding(loaded):
    tokenizer, _, oracle = loaded
    assert tokenizer.end_token_id == oracle.eos_token_id
    for text in TEXTS:
        assert tokenizer.encode(text) == oracle(text).input_ids
    ids = list(range(len(oracle)))
    parser = ReplyParser(Markup(tokenizer, Notation()), Prompt([]))
    assert parser.feed(ids, "length").text == oracle.decode(
        ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


@pytest.mark.parametrize(
    ("messages", "tools", "options"),
    [
        ([{"role": "user", "content": "Hi"}], None, {}),
        (TURNS, None, {}),
        ([QUESTION], [TOOL], {"controls": {"citations": True}, "documents": [{"text": "It is."}]}),
    ],
)
def test_chat_prompts(loaded, messages, tools, options):
    _, chat, oracle = loaded
    if tools and "tools" not in oracle.chat_template:
        with pytest.raises(RequestError, match="no place for tools"):
            chat.encode(messages, tools=tools)
        tools, options = None, {}
    prompt = chat.encode(messages, tools=tools, options=options)
    assert prompt.token_ids == oracle.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False, **options
    )
