// How threads combine values. The source is the common ground of CUDA C++, HIP and OpenCL C.
//
// A prelude defines the types u32, i32, u64 and i64, and:
//   KERNEL(threads), FN, UNROLL          a kernel's head, an inlined function, an unrolled loop
//   GLOBAL, LOCAL, SHARED                pointers to device and to block memory; a block variable
//   THREAD, BLOCK_X, BLOCK_Y             indexes
//   BARRIER()                            for the block, ordering both kinds of memory
//   ADD_LOCAL(p, n), ADD_GLOBAL(p, n)    32-bit atomic additions that return the old value
//   BITS_OF(f), FLOAT_OF(bits), POPCOUNT(u32), LEADING_ZEROS(u64), MULTIPLY_HIGH(u64, u64)
// It must keep multiplications and additions from being fused. It may add faster primitives:
//   SHUFFLE_XOR(u32, lanes), SHUFFLE_UP(u32, lanes)   within aligned groups of 32 lanes
//   TEAM_MAX(u32), TEAM_SUM(u32), HALF_TO_FLOAT(bits)
//   OR_GLOBAL(p, bits)                   a 32-bit atomic or
//   FENCE_DEVICE()                       orders a thread's memory accesses for all other blocks
//   LET_NEXT_KERNEL_START(), AWAIT_LAST_KERNEL()   for a launch that overlaps the one before
//
// A team is 32 consecutive threads, whatever the hardware's own width. Without shuffles a team
// talks through block memory, so every function here must be reached by the whole block. A CPU
// does best with a block of one thread, which is then its own team.

#define ROLLED _Pragma("unroll 1")  // code that runs once costs its size in instruction fetches
#ifndef AWAIT_LAST_KERNEL
#define AWAIT_LAST_KERNEL() (void)0
#define LET_NEXT_KERNEL_START() (void)0
#endif

#define LANE (THREAD % TEAM_SIZE)
#define TEAM (THREAD / TEAM_SIZE)
#define TEAMS (THREADS / TEAM_SIZE)

// Who goes through work that only the first team needs. The rest would only hold it up, unless
// their barriers are needed. A wavefront, which may have 64 lanes, stays together.
#ifdef SHUFFLE_XOR
#define WITH_FIRST_TEAM (THREAD < 64)
#else
#define WITH_FIRST_TEAM true
#endif

typedef struct {
  u64 by_team[TEAMS];
  u64 message[2];
#ifndef SHUFFLE_XOR
  u64 by_thread[THREADS];
#endif
} Exchange;

FN u32 smaller(u32 a, u32 b) { return a < b ? a : b; }
FN u32 larger(u32 a, u32 b) { return a > b ? a : b; }
FN u64 smaller64(u64 a, u64 b) { return a < b ? a : b; }
FN u64 larger64(u64 a, u64 b) { return a > b ? a : b; }

#ifdef SHUFFLE_XOR

FN u32 team_max(LOCAL Exchange *exchange, u32 value) {
#ifdef TEAM_MAX
  return TEAM_MAX(value);
#else
  UNROLL for (u32 lanes = 1; lanes < TEAM_SIZE; lanes *= 2)
    value = larger(value, SHUFFLE_XOR(value, lanes));
  return value;
#endif
}

FN u32 team_sum(LOCAL Exchange *exchange, u32 value) {
#ifdef TEAM_SUM
  return TEAM_SUM(value);
#else
  UNROLL for (u32 lanes = 1; lanes < TEAM_SIZE; lanes *= 2) value += SHUFFLE_XOR(value, lanes);
  return value;
#endif
}

// The sum over this lane and those before it.
FN u64 team_scan(LOCAL Exchange *exchange, u64 value) {
  UNROLL for (u32 lanes = 1; lanes < TEAM_SIZE; lanes *= 2) {
    u64 high = SHUFFLE_UP((u32)(value >> 32), lanes);
    u64 earlier = high << 32 | SHUFFLE_UP((u32)value, lanes);
    if (LANE >= lanes) value += earlier;
  }
  return value;
}

#else

#define BY_FOURS _Pragma("unroll 4")  // all 32 loads at once would spill registers on an Arc

// The team's values, one a lane.
FN LOCAL const u64 *team_values(LOCAL Exchange *exchange, u64 value) {
  BARRIER();  // the last round's readers are done
  exchange->by_thread[THREAD] = value;
  BARRIER();  // every lane has written
  return exchange->by_thread + TEAM * TEAM_SIZE;
}

FN u32 team_max(LOCAL Exchange *exchange, u32 value) {
  LOCAL const u64 *values = team_values(exchange, value);
  BY_FOURS for (u32 lane = 0; lane < TEAM_SIZE; lane++)
    value = larger(value, (u32)values[lane]);
  return value;
}

FN u32 team_sum(LOCAL Exchange *exchange, u32 value) {
  LOCAL const u64 *values = team_values(exchange, value);
  u32 sum = 0;
  BY_FOURS for (u32 lane = 0; lane < TEAM_SIZE; lane++) sum += (u32)values[lane];
  return sum;
}

FN u64 team_scan(LOCAL Exchange *exchange, u64 value) {
  LOCAL const u64 *values = team_values(exchange, value);
  ROLLED for (u32 lane = 0; lane < LANE; lane++) value += values[lane];
  return value;
}

#endif

FN u64 team_max64(LOCAL Exchange *exchange, u64 value) {
  u32 high = team_max(exchange, (u32)(value >> 32));
  return (u64)high << 32 | team_max(exchange, (u32)(value >> 32) == high ? (u32)value : 0);
}

// One value from each team's last lane.
FN LOCAL const u64 *values_by_team(LOCAL Exchange *exchange, u64 value) {
  BARRIER();  // the last round's readers are done
  if (LANE == TEAM_SIZE - 1) exchange->by_team[TEAM] = value;
  BARRIER();  // every team has written
  return exchange->by_team;
}

FN u64 block_max(LOCAL Exchange *exchange, u64 value) {
  LOCAL const u64 *maxima = values_by_team(exchange, team_max64(exchange, value));
  return team_max64(exchange, maxima[LANE % TEAMS]);
}

// Where one thread's amount lies when all threads' amounts are laid end to end.
typedef struct {
  u64 before, own, total;
} Stretch;

#ifdef TEAM_SUM

// In parts that leave room for the carries. The three sums run side by side.
FN u64 team_sum64(u64 value) {
  u64 low = TEAM_SUM((u32)value & 0x3fffff), middle = TEAM_SUM((u32)(value >> 22) & 0x3fffff);
  return low + (middle << 22) + ((u64)TEAM_SUM((u32)(value >> 44)) << 44);
}

FN u64 sum_of_teams(LOCAL const u64 *sums, u32 teams) {
  return team_sum64(LANE < teams ? sums[LANE] : 0);
}

#else

FN u64 sum_of_teams(LOCAL const u64 *sums, u32 teams) {
  u64 sum = 0;
  UNROLL for (u32 team = 0; team < TEAMS; team++) sum += team < teams ? sums[team] : 0;
  return sum;
}

#endif

FN Stretch block_scan(LOCAL Exchange *exchange, u64 own) {
  u64 through = team_scan(exchange, own);
  LOCAL const u64 *sums = values_by_team(exchange, through);
  Stretch stretch = {sum_of_teams(sums, TEAM) + through - own, own, sum_of_teams(sums, TEAMS)};
  return stretch;
}

FN u64 block_sum(LOCAL Exchange *exchange, u64 value) {
#ifdef TEAM_SUM
  return sum_of_teams(values_by_team(exchange, team_sum64(value)), TEAMS);
#else
  return block_scan(exchange, value).total;
#endif
}

FN bool covers(u64 before, u64 own, u64 point) { return before <= point && point - before < own; }

typedef struct {
  u64 first, second;
} Pair;

// From the one thread that is the sender to all.
FN Pair broadcast(LOCAL Exchange *exchange, bool is_sender, u64 first, u64 second) {
  BARRIER();  // the last message has been read
  if (is_sender) {
    exchange->message[0] = first;
    exchange->message[1] = second;
  }
  BARRIER();  // this one is written
  Pair pair = {exchange->message[0], exchange->message[1]};
  return pair;
}
