// The head norms, RoPE and the cache write. A block takes a token.
//
// Also defined by the caller: HEADS, of the queries; and THREADS.

#include "rotary.cuh"

constexpr int ALL_HEADS = HEADS + 2 * KV_HEADS, AT_ONCE = THREADS / LANES_PER_HEAD;
constexpr int PASSES = (ALL_HEADS + AT_ONCE - 1) / AT_ONCE;

extern "C" __global__ void __launch_bounds__(THREADS)
    hopper_rotary(const __grid_constant__ Projections step, u16* queries) {
  const i64 token = blockIdx.x;
  const int first = threadIdx.x % THREADS / LANES_PER_HEAD;
  auto index_of = [&](int pass) { return pass * AT_ONCE + first; };

  // The batch is older than the embedding, which lets no kernel start early.
  let_next_kernel_start();
  const i64 slot = __ldcg(step.slots + token);
  const Angles angles(step.angles + __ldcg(step.positions + token) * HEAD_DIM);
  const Gains query_gains(step.query_gain), key_gains(step.key_gain);
  await_inputs();

  Head heads[PASSES];
  UNROLL for (int pass = 0; pass < PASSES; ++pass)
    if (index_of(pass) < ALL_HEADS)
      heads[pass].load(step.qkv + token * step.qkv_stride + index_of(pass) * HEAD_DIM);
  UNROLL for (int pass = 0; pass < PASSES; ++pass) {
    const int index = index_of(pass);
    Head head = heads[pass];
    if (pass * AT_ONCE < HEADS + KV_HEADS) {
      const Gains gains = index < HEADS ? query_gains : key_gains;
      const Head turned = head.turned(gains, angles, step.eps);
      if (index < HEADS + KV_HEADS) head = turned;
    }
    if (index < HEADS) head.store(queries + (token * HEADS + index) * HEAD_DIM);
    else if (index < ALL_HEADS) head.store(step.cached(slot, index - HEADS));
  }
}
