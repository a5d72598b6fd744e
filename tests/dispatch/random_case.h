/* Random test cases that a kernel supports, drawn from the capabilities that it declares. */
#ifndef AFFINE_TESTS_DISPATCH_RANDOM_CASE_H
#define AFFINE_TESTS_DISPATCH_RANDOM_CASE_H

#include "core/random.h"
#include "support/gemm_case.h"

/* Limit per problem, because the reference implementation and a simulated GPU are slow. */
enum { TEST_MAX_MULTIPLY_ADDS = 12000000 };

struct rng {
    uint64_t seed, counter;
};

static inline int64_t random_below(struct rng *rng, int64_t limit)
{
    return (int64_t)(affine_random(rng->seed, rng->counter++) % (uint64_t)limit);
}

/* Generates random dtypes, layouts and features for m, n and k until `kernel` supports a case, or returns false. */
bool test_generate_supported_case(struct rng *rng, const affine_kernel *kernel, int64_t m, int64_t n, int64_t k,
                                  test_gemm_case *gemm);

#endif
