#include "train/options.h"

#include <float.h>
#include <math.h>

static affine_status validate_range(const char *name, double value, double limit)
{
    if (!(value >= 0 && value < limit))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is %g but must be at least 0 and below %g", name, value, limit);
    return AFFINE_OK;
}

affine_trainer_options affine_trainer_get_default_options(affine_optimizer optimizer)
{
    affine_trainer_options options = {
        .optimizer = optimizer, .learning_rate = 1e-3, .defaults_id = (int)(1 + (unsigned)optimizer)};
    if (optimizer == AFFINE_OPTIMIZER_ADAMW) {
        options.weight_decay = 0.01;
        options.beta1 = 0.9;
        options.beta2 = 0.999;
        options.epsilon = 1e-8;
    }
    return options;
}

/* Gives each 0 its meaning: itself in a struct that started from the defaults, and otherwise the default. */
static affine_status resolve_zeros(affine_trainer_options *options)
{
    const affine_trainer_options defaults = affine_trainer_get_default_options(options->optimizer);
    if (options->defaults_id == defaults.defaults_id)
        return AFFINE_OK;
    if (options->defaults_id != 0)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "the options hold the defaults of another optimizer: pass the "
                                                  "optimizer to affine_trainer_get_default_options");
    if (options->learning_rate == 0)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "learning_rate is 0, which may mean 0 or the default: set it, or "
                                                  "start from affine_trainer_get_default_options");
    options->beta1 = options->beta1 == 0 ? defaults.beta1 : options->beta1;
    options->beta2 = options->beta2 == 0 ? defaults.beta2 : options->beta2;
    options->epsilon = options->epsilon == 0 ? defaults.epsilon : options->epsilon;
    return AFFINE_OK;
}

static affine_status validate_options(const affine_trainer_options *options)
{
    if ((unsigned)options->optimizer > AFFINE_OPTIMIZER_ADAMW)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "optimizer is %d, which is not an affine_optimizer",
                           (int)options->optimizer);
    const bool is_adamw = options->optimizer == AFFINE_OPTIMIZER_ADAMW;
    const struct {
        const char *name;
        double value, limit;
        bool is_applicable;
    } hyperparameters[] = {
        {"learning_rate", options->learning_rate, INFINITY, true},
        {"weight_decay", options->weight_decay, INFINITY, true},
        {"momentum", options->momentum, INFINITY, !is_adamw},
        {"beta1", options->beta1, 1, is_adamw},
        {"beta2", options->beta2, 1, is_adamw},
        {"epsilon", options->epsilon, INFINITY, is_adamw},
        {"max_gradient_norm", options->max_gradient_norm, INFINITY, true},
    };
    for (size_t i = 0; i < AFFINE_COUNT(hyperparameters); i++) {
        const double value = hyperparameters[i].value;
        AFFINE_TRY(validate_range(hyperparameters[i].name, value, hyperparameters[i].limit));
        if (value != 0 && !hyperparameters[i].is_applicable)
            return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT,
                               "%s is %g, but the optimizer is %s, which has no such hyperparameter",
                               hyperparameters[i].name, value, is_adamw ? "AdamW" : "SGD");
    }
    return AFFINE_OK;
}

affine_status affine_validate_learning_rate(double learning_rate)
{
    return validate_range("learning_rate", learning_rate, INFINITY);
}

affine_status affine_resolve_trainer_options(const affine_trainer_options *options, affine_dtype dtype,
                                             affine_trainer_options *resolved)
{
    *resolved = options ? *options : affine_trainer_get_default_options(AFFINE_OPTIMIZER_SGD);
    AFFINE_TRY(validate_options(resolved));
    AFFINE_TRY(resolve_zeros(resolved));
    /* A variance below the smallest normal number may be flushed to zero, which must not become a divisor. */
    resolved->epsilon = fmax(resolved->epsilon, sqrt(dtype == AFFINE_F64 ? DBL_MIN : FLT_MIN));
    return AFFINE_OK;
}
