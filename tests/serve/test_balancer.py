from hypothesis import given
from hypothesis import strategies as st

from deepinfer_bench.studies.routing import shares_of_perfect
from deepinfer_core.api import Media, Prompt
from deepinfer_serve.balancer import Balancer, Claim, Member
from deepinfer_serve.prepare import measure
from deepinfer_serve.wire import Info, Measured


def cluster(*roles):
    balancer = Balancer()
    for name, role in zip("abcd", roles, strict=False):
        balancer.add(Member(name, Info("model", 4096, 2, 500, 4096, role=role)))
    return balancer


def place(balancer, stage, prompt, **more):
    if isinstance(prompt, int):
        prompt = Measured(prompt, prompt, [])
    balancer.claim(claim := Claim(stage, prompt, lambda _: None, **more))
    return claim


def names(claims):
    return "".join(claim.member.name if claim.member else "-" for claim in claims)


def test_images_go_where_the_fewest_image_tokens_are_queued():
    balancer = cluster("encode", "encode")
    assert names(place(balancer, "encode", size) for size in (900, 300, 300, 400, 1)) == "abbba"


def test_a_prompt_waits_for_quota_and_then_takes_the_first_that_is_free():
    balancer = cluster("prefill", "prefill")
    claims = [place(balancer, "prefill", size) for size in (3000, 600, 600, 10)]
    assert names(claims) == "abb-"
    balancer.release(claims[1])
    assert names(claims) == "abbb"


def test_a_prompt_follows_its_prefix_but_not_to_another_image():
    def prompt(length, image):
        return measure(Prompt(range(length), (Media(3, 5, image, None),)))

    for role, stage in (("prefill", "prefill"), ("all", "decode")):
        balancer = cluster(role, role)
        claims = [place(balancer, stage, each) for each in (10, prompt(640, b"x"))]
        for claim in claims:
            balancer.release(claim)
        later = [place(balancer, stage, prompt(700, image)) for image in (b"x", b"y")]
        assert names(claims + later) == "abba"
        assert balancer.members["b"].uncached(prompt(700, b"y")) == 700


def test_a_prompt_does_not_follow_a_prefix_with_another_salt():
    balancer, prompt = cluster("all"), Prompt(range(640))
    place(balancer, "decode", measure(prompt.salted("a")))
    salted = [prompt.salted("a"), prompt.salted("b"), prompt]
    assert [balancer.members["a"].uncached(measure(each)) for each in salted] == [0, 640, 640]


def test_a_request_with_many_outputs_does_not_fill_an_engine():
    balancer = cluster("decode")
    assert names(place(balancer, "decode", 9, sequences=n) for n in (1024, 1, 1)) == "aa-"


def test_owners_take_turns():
    balancer = cluster("prefill")
    claims = [place(balancer, "prefill", 500, owner=owner) for owner in "xxxxxy"]
    for claim in claims[:2]:
        balancer.release(claim)
    assert names(claims) == "aaa--a"


def test_an_owner_beyond_its_share_leaves_room_for_others():
    balancer = cluster("decode")
    assert names(place(balancer, "decode", 9, owner=owner) for owner in "xxxyy") == "aa-a-"


def test_decoding_goes_by_requests_and_their_length_and_holds_back_prefill():
    balancer = cluster("decode", "decode", "prefill")
    claims = [place(balancer, "decode", 100) for _ in range(2)]
    balancer.grow(claims[0], 1000)
    claims += [place(balancer, "decode", 100) for _ in range(5)]
    assert names([*claims, held := place(balancer, "prefill", 100)]) == "abba----"
    balancer.release(claims[0])
    assert names([*claims, held]) == "abbaa--c"


@given(st.lists(st.tuples(st.sampled_from(["prefill", "decode"]), st.integers(1, 2000))), st.data())
def test_in_whatever_order_claims_end_nothing_is_left_on_the_books(work, data):
    balancer = cluster("prefill", "decode", "decode")
    claims = [place(balancer, *each) for each in work]
    for claim in data.draw(st.permutations(claims)):
        balancer.release(claim)
        assert all(member.sequences <= 2 for member in balancer.serving("decode"))
    assert not any(balancer.waiting.values())
    assert {(member.tokens, member.sequences) for member in balancer.members.values()} == {(0, 0)}


def test_simulated_engines_come_close_to_perfect_balance():
    ours, round_robin = shares_of_perfect(pairs=6, warm_up=150, seconds=150)
    assert ours > max(0.9, round_robin)
