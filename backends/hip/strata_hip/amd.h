// AMD's own part of the prelude.

#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads)

// A wavefront has 32 or 64 lanes. The width keeps two teams in one wavefront apart.
#define SHUFFLE_XOR(value, lanes) __shfl_xor(value, (int)(lanes), TEAM_SIZE)
#define SHUFFLE_UP(value, lanes) __shfl_up(value, lanes, TEAM_SIZE)
