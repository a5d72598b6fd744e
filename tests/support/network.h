/* A chain with its layers, for tests. */
#ifndef AFFINE_TESTS_SUPPORT_NETWORK_H
#define AFFINE_TESTS_SUPPORT_NETWORK_H

#include "support/test.h"

enum { TEST_MAX_LAYERS = 30 };

typedef struct {
    int layer_count;
    int64_t widths[TEST_MAX_LAYERS + 1];
    affine_dtype dtype;
    affine_activation hidden_activation, last_activation;
    bool gated, no_bias; /* apply to the second layer only */
} test_network_config;

typedef struct {
    affine_linear *layers[TEST_MAX_LAYERS];
    affine_chain *chain;
} test_network;

/* Equal configurations produce identical parameters. */
test_network test_network_create(affine_context *context, const test_network_config *config);
void test_network_destroy(test_network *network);

#endif
