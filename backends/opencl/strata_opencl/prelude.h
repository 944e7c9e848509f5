// OpenCL C 1.2, for the OpenCL and SYCL backends.

#pragma OPENCL FP_CONTRACT OFF

typedef uint u32;
typedef int i32;
typedef ulong u64;
typedef long i64;

#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) SUB_GROUPS
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define THREAD ((u32)get_local_id(0))
#define BLOCK_X ((u32)get_group_id(0))
#define BLOCK_Y ((u32)get_group_id(1))
#define ADD_LOCAL(pointer, amount) atomic_add(pointer, (u32)(amount))
#define ADD_GLOBAL(pointer, amount) atomic_add(pointer, (u32)(amount))
#define OR_GLOBAL(pointer, bits) atomic_or(pointer, (u32)(bits))
#define BITS_OF(value) as_uint(value)
#define FLOAT_OF(bits) as_float((u32)(bits))
#define POPCOUNT(bits) popcount(bits)
#define LEADING_ZEROS(bits) ((u32)clz(bits))
#define MULTIPLY_HIGH(a, b) mul_hi((u64)(a), (u64)(b))

#if THREADS > 1
#define FN static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#else
// One thread has a whole chunk, too much to unroll, and needs no barrier. PoCL's compile time
// doubles with each barrier under a condition, so it can build no other shape.
#define FN static
#define UNROLL
#define BARRIER()
#endif

// No sub-group function is used. Where a driver chooses the size, a sub-group may be partial and a
// reduction silently wrong. Even if it is forced, Intel's runtime for AVX2 gives wrong ones.
#if THREADS > 1 && defined(SUB_GROUP_SIZE)
#define SUB_GROUPS __attribute__((intel_reqd_sub_group_size(SUB_GROUP_SIZE)))
#else
#define SUB_GROUPS
#endif
