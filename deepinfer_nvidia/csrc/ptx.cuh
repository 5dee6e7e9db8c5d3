// Hopper's instructions, by name. An address in shared memory is a 32-bit number.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr float LOG2_E = 1.4426950408889634f;
constexpr u32 ALL_LANES = 0xFFFFFFFF;
// The width of a swizzled tile: 64 bfloat16 values.
constexpr int ROW_BYTES = 128;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE int ceil_div(int size, int block) { return (size + block - 1) / block; }

// Read from one lane, so that the compiler knows that the whole warp takes the same branches.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// True in one lane of a whole warp. The compiler then knows that TMA's operands are uniform.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class T = uint4>
DEVICE T* in_shared(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// A whole group of four warps changes its registers for each thread.
template <int COUNT>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Programmatic dependent launch.

DEVICE void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Barriers.

DEVICE void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void await_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void arrive_in_block(u32 barrier, u32 block) {
  asm volatile(
      "{ .reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(block)
      : "memory");
}

DEVICE void arrive_and_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Its two halves. They order no writes, which spares a fence.
DEVICE void signal_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

DEVICE void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Write to a block of the cluster, whose barrier counts the bytes.
DEVICE void send(u32 block, u32 to, u32 barrier, float4 values) {
  asm volatile(
      "{ .reg .b32 to, barrier;\n"
      "mapa.shared::cluster.u32 to, %1, %0;\n"
      "mapa.shared::cluster.u32 barrier, %2, %0;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(block),
      "r"(to), "r"(barrier), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
      : "memory");
}

// Named barriers. Number 0 is that of `__syncthreads`.
DEVICE void sync_threads(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Also return whether any of them votes so.
DEVICE bool any_thread(int name, int threads, bool vote) {
  u32 any;
  asm volatile(
      "{ .reg .pred any; setp.ne.u32 any, %3, 0; bar.red.or.pred any, %1, %2, any;\n"
      "selp.u32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(name), "r"(threads), "r"(u32(vote))
      : "memory");
  return any;
}

DEVICE void signal_threads(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// One side's position in a ring of stages, each with a barrier for "filled" and one for "emptied".
struct Ring {
  u32 barriers;
  int stages;
  int stage = 0;
  u32 parity = 0;

  DEVICE u32 filled(int index) const { return barriers + 16 * index; }
  DEVICE u32 emptied(int index) const { return barriers + 16 * index + 8; }
  DEVICE void await_filled() const { await_phase(filled(stage), parity); }
  DEVICE void await_emptied() const { await_phase(emptied(stage), parity ^ 1); }

  DEVICE void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }

  DEVICE void init(int readers, int writers = 1) const {
    for (int index = threadIdx.x; index < stages; index += blockDim.x) {
      init_barrier(filled(index), writers);
      init_barrier(emptied(index), readers);
    }
    publish_barriers();
  }
};

// The tensor memory accelerator (TMA). What lies outside a tensor arrives as zeros.

DEVICE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#define LOAD_TILE(rank) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"

DEVICE void load_tile(u32 to, u32 barrier, const TensorMap& map, int x, int y) {
  asm volatile(LOAD_TILE("2d") " [%0], [%2, {%3, %4}], [%1];" ::"r"(to), "r"(barrier), "l"(&map),
               "r"(x), "r"(y)
               : "memory");
}

DEVICE void load_tile(u32 to, u32 barrier, const TensorMap& map, int x, int y, int z) {
  asm volatile(LOAD_TILE("3d") " [%0], [%2, {%3, %4, %5}], [%1];" ::"r"(to), "r"(barrier),
               "l"(&map), "r"(x), "r"(y), "r"(z)
               : "memory");
}

DEVICE void load_bytes(u32 to, u32 barrier, const void* from, u32 bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], %3, [%1];" ::
          "r"(to), "r"(barrier), "l"(from), "r"(bytes)
      : "memory");
}

// Policies for L2. What is read only once should not push out what will be read again.

DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE u64 evict_normally() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE void load_bytes(u32 to, u32 barrier, const void* from, u32 bytes, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%2], %3, [%1], %4;" ::"r"(to),
      "r"(barrier), "l"(from), "r"(bytes), "l"(policy)
      : "memory");
}

DEVICE void load_tile(u32 to, u32 barrier, const TensorMap& map, int x, int y, int z, u64 policy) {
  asm volatile(LOAD_TILE("3d") ".L2::cache_hint [%0], [%2, {%3, %4, %5}], [%1], %6;" ::"r"(to),
               "r"(barrier), "l"(&map), "r"(x), "r"(y), "r"(z), "l"(policy)
               : "memory");
}

// Each block of the cluster whose bit is set gets the tile, at the same address.
DEVICE void multicast_tile(u32 to, u32 barrier, const TensorMap& map, int x, int y, u16 blocks,
                           u64 policy) {
  if (blocks & (blocks - 1))
    asm volatile(
        LOAD_TILE("2d") ".multicast::cluster.L2::cache_hint [%0], [%2, {%3, %4}], [%1], %5, %6;" ::
            "r"(to), "r"(barrier), "l"(&map), "r"(x), "r"(y), "h"(blocks), "l"(policy)
        : "memory");
  else
    asm volatile(LOAD_TILE("2d") ".L2::cache_hint [%0], [%2, {%3, %4}], [%1], %5;" ::"r"(to),
                 "r"(barrier), "l"(&map), "r"(x), "r"(y), "l"(policy)
                 : "memory");
}

DEVICE void prefetch_bytes(const void* from, u32 bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
               "r"(bytes), "l"(policy)
               : "memory");
}

DEVICE void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void store_tile(const TensorMap& map, int x, int y, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(x), "r"(y), "r"(from)
      : "memory");
}

DEVICE void store_bytes(void* to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Wait until all but the thread's last PENDING stores have been read from shared memory.
template <int PENDING>
DEVICE void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// A thread's own copies of 16 bytes, which take no registers while they last.

DEVICE void begin_copy(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// The compiler takes nine instructions for `if (wanted) begin_copy(to, from + index)`, and not three.
DEVICE void begin_copy_if(bool wanted, u32 to, const uint4* from, u32 index) {
  asm volatile(
      "{ .reg .pred wanted; .reg .b64 from;\n"
      "setp.ne.u32 wanted, %0, 0; mad.wide.u32 from, %3, 16, %2;\n"
      "@wanted cp.async.cg.shared.global [%1], [from], 16; }" ::"r"(u32(wanted)),
      "r"(to), "l"(from), "r"(index)
      : "memory");
}

// Zeros arrive in place of what is not `wanted`, whose address is never read.
DEVICE void begin_copy_or_zero(u32 to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

DEVICE void begin_word_copy(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int RUNNING>
DEVICE void await_committed_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(RUNNING) : "memory");
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Stores that take no branch, so that the work for several can overlap.

DEVICE void store_if(bool wanted, void* to, u32 word) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %0, 0; @wanted st.global.b32 [%1], %2; }" ::
                   "r"(u32(wanted)), "l"(to), "r"(word));
}

DEVICE void store_if(bool wanted, void* to, u32 first, u32 second) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %0, 0; @wanted st.global.v2.b32 [%1], {%2, %3}; }" ::
          "r"(u32(wanted)), "l"(to), "r"(first), "r"(second));
}

// Tensor cores. `wgmma.cuh`, which nvrtc.py writes, has the products themselves.

// A tile of swizzled rows. One that is read transposed goes on `next_columns` bytes further.
DEVICE u64 describe_tile(u32 address, u32 next_columns = 16) {
  constexpr u64 SWIZZLED = 1ull << 62, NEXT_EIGHT_ROWS = u64(8 * ROW_BYTES / 16) << 32;
  return SWIZZLED | NEXT_EIGHT_ROWS | u64(next_columns / 16) << 16 | (address & 0x3FFFF) / 16;
}

// Rows that are not swizzled. Eight lie together in pieces of 16 bytes, `next_piece` apart, and the
// next eight follow two such pieces.
DEVICE u64 describe_plain_tile(u32 address, u32 next_piece) {
  return u64(next_piece / 8) << 32 | u64(next_piece / 16) << 16 | (address & 0x3FFFF) / 16;
}

// The tile so many bytes further. The compiler would spend four instructions on a 64-bit sum.
DEVICE u64 move_tile(u64 tile, u32 bytes) { return tile >> 32 << 32 | u32(tile) + bytes / 16; }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int RUNNING>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

// Keeps the compiler from moving a use of these registers past this point.
template <int COUNT>
DEVICE void pin(float (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int COUNT>
DEVICE void pin(u32 (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

DEVICE void load_fragment(u32* fragment, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(row)
               : "memory");
}

DEVICE void load_transposed(u32* fragment, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(row)
               : "memory");
}

DEVICE void store_transposed(u32 row, const u32* fragment) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

// Store 8 by 8 values of 16 bits. Each of the first eight lanes says where a column goes.
DEVICE void store_transposed(u32 to, u32 pair) {
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(to), "r"(pair)
               : "memory");
}

DEVICE void store_transposed(u32 to, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(to),
               "r"(first), "r"(second)
               : "memory");
}

// One warp's `sums += a @ b`, with an `a` of 16 by 16 and 8 columns. It rounds as a group's does.
DEVICE void multiply_in_warp(float* sums, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same with 16 columns.
DEVICE void multiply_squares(float* sums, const u32* a, const u32* b) {
  multiply_in_warp(sums, a, b), multiply_in_warp(sums + 4, a, b + 2);
}

// Transpose the 8 by 8 values of 16 bits of which each lane has two.
DEVICE u32 transpose(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Arithmetic.

// Each of the low four nibbles of `indices` names one of the eight bytes.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 indices) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(indices));
  return picked;
}

DEVICE u32 rotate_right(u32 word, int bits) { return __funnelshift_r(word, word, bits); }

// With two constants the compiler would take two instructions.
DEVICE u32 masked_and_set(u32 word, u32 mask, u32 set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(set));
  return word;
}

DEVICE u32 to_fp8_pair(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 to_bfloat16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 to_float16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u32 multiply_float16_pairs(u32 first, u32 second) {
  u32 products;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(products) : "r"(first), "r"(second));
  return products;
}

DEVICE u32 multiply_pairs(u32 first, u32 second) {
  u32 products;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(products) : "r"(first), "r"(second));
  return products;
}

DEVICE u32 subtract_pairs(u32 first, u32 second) {
  u32 differences;
  asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(differences) : "r"(first), "r"(second));
  return differences;
}

DEVICE u32 multiply_add_pairs(u32 first, u32 second, u32 third) {
  u32 sums;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sums) : "r"(first), "r"(second), "r"(third));
  return sums;
}

// One half of a pair, in both. Arithmetic on pairs does this at no cost.
DEVICE u32 twice(u32 pair, int half) {
  u16 halves[2];
  u32 both;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(both) : "h"(halves[half]));
  return both;
}

// The larger magnitudes. Each has the product of the two signs.
DEVICE u32 larger_pairs(u32 first, u32 second) {
  u32 larger;
  asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(first), "r"(second));
  return larger;
}

DEVICE float from_bfloat16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

DEVICE float2 from_bfloat16_pair(u32 pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

DEVICE uint4 to_bfloat16_unit(const float* x) {
  return {to_bfloat16_pair(x[0], x[1]), to_bfloat16_pair(x[2], x[3]),
          to_bfloat16_pair(x[4], x[5]), to_bfloat16_pair(x[6], x[7])};
}

// Unlike `fminf`, it keeps a NaN.
DEVICE float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

DEVICE float inverse_root(float value) {
  float root;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(value));
  return root;
}

DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

DEVICE float reciprocal(float value) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
  return inverse;
}

DEVICE float sigmoid(float value) {
  return reciprocal(1 + power_of_two(-LOG2_E * value));
}

DEVICE float swiglu(float gate, float up) { return gate * sigmoid(gate) * up; }

// GELU's approximation by tanh is the sigmoid of a cubic.
DEVICE float geglu(float gate, float up) {
  constexpr float SLOPE = -1.5957691216057308 * 1.4426950408889634, CUBIC = 0.044715 * SLOPE;
  return gate * reciprocal(1 + power_of_two(gate * fmaf(gate * gate, CUBIC, SLOPE))) * up;
}
