#include "support/network.h"

test_network test_network_create(affine_context *context, const test_network_config *config)
{
    test_network network = {0};
    for (int i = 0; i < config->layer_count; i++) {
        const affine_linear_options options = {
            .in_features = config->widths[i],
            .out_features = config->widths[i + 1],
            .no_bias = config->no_bias && i == 1,
            .dtype = config->dtype,
            .activation = i + 1 < config->layer_count ? config->hidden_activation : config->last_activation,
            .gated = config->gated && i == 1,
            .seed = test_seed + (uint64_t)i + 1,
        };
        assert_ok(affine_linear_create(context, &options, &network.layers[i]));
    }
    assert_ok(affine_chain_create(context, (size_t)config->layer_count, network.layers, &network.chain));
    return network;
}

void test_network_destroy(test_network *network)
{
    affine_chain_destroy(network->chain);
    for (int i = 0; i < TEST_MAX_LAYERS; i++)
        affine_linear_destroy(network->layers[i]);
}
