// What the planner and the attention kernel agree on.
//
// For one key head, the queries are *lines*: (token, head in the group). A *tile* is some
// consecutive tokens, whose lines meet each page in one product. It is a part of one sequence, or
// several whole ones, its *members*, that begin with the same pages and so read those once.
//
// A context is cut into *segments* at fixed positions. A line attends to each segment by itself,
// and the results are merged in order. So it gets the same bits in any tile, and whether one block
// takes the whole context or each segment has its own.
//
// Defined by the caller: WINDOW, the keys that a query sees, or 0 for all; and MIN_SHIFT and
// MAX_SHIFT, the logarithms of the fewest and the most pages in a segment.
#pragma once

#include "ptx.cuh"

constexpr int PAGE = 64;
constexpr int MAX_MEMBERS = 32;

// Return the position of the first key that a query sees.
DEVICE int oldest_key(int position) { return WINDOW ? max(position + 1 - WINDOW, 0) : 0; }

DEVICE int oldest_page(int position) { return oldest_key(position) / PAGE; }

DEVICE int limit_shift(int shift) { return max(min(shift, MAX_SHIFT), MIN_SHIFT); }

// The first eight segments are the shortest. From there on, four segments double the context.
DEVICE int segment_shift(int page) { return limit_shift(29 - __clz(page)); }

DEVICE bool starts_segment(int page) { return !(page & ((1 << segment_shift(page)) - 1)); }

DEVICE int segment_of(int page) {
  const int shift = segment_shift(page);
  return 4 * (shift - MIN_SHIFT) + (page >> shift);
}

DEVICE int first_page_of(int segment) {
  const int shift = limit_shift(MIN_SHIFT + segment / 4 - 1);
  return (segment - 4 * (shift - MIN_SHIFT)) << shift;
}

// A tile, with all its segments or with one.
struct alignas(16) Item {
  int sequence, members, token, tokens;
  int shared_pages;  // Where the pages end that all its members have.
  int parts;         // 1, or the number of segments that it sees.
  int part;          // Which of them this is.
  int first_slot;    // Where the parts leave their results.
};

struct alignas(16) Queue {
  int size;
  u32 tickets;  // Blocks draw their work from this. The last draw puts it back to 0.
};

struct Sequences {
  const i64 *query_starts, *seq_lens, *rows;
  const int* page_table;
  i64 table_stride;

  DEVICE int start(int sequence) const { return __ldcg(query_starts + sequence); }
  DEVICE int count(int sequence) const { return start(sequence + 1) - start(sequence); }
  DEVICE int length(int sequence) const { return __ldcg(seq_lens + sequence); }
  DEVICE int past(int sequence) const { return length(sequence) - count(sequence); }

  DEVICE const int* pages(int sequence) const {
    return page_table + __ldcg(rows + sequence) * table_stride;
  }
};
