/* The algorithms in the documentation of torch.optim.SGD and torch.optim.AdamW, one element at a time in f64. */
#include "reference/backend.h"

#include <float.h>
#include <math.h>

/* Sets state[position] to decay * state[position] + addend, or to 0 if that is subnormal, and returns that value before
 * rounding. */
static double update_moment(const affine_step_params *params, void *state, int64_t position, double decay,
                            double addend)
{
    const affine_dtype dtype = affine_get_accumulator_dtype(params->dtype);
    const double moment = decay * affine_load(state, dtype, position) + addend;
    affine_store(state, dtype, position, fabs(moment) < (dtype == AFFINE_F64 ? DBL_MIN : FLT_MIN) ? 0 : moment);
    return moment;
}

/* Returns the value that the learning rate multiplies. */
static double compute_update(const affine_step_params *params, int64_t position, double value)
{
    const affine_trainer_options *options = &params->options;
    const double gradient = affine_get_clip_factor(params) *
                            affine_load(params->gradient, affine_get_accumulator_dtype(params->dtype), position);
    const double decay = options->weight_decay != 0 ? options->weight_decay * value : 0;
    if (options->optimizer == AFFINE_OPTIMIZER_SGD)
        return params->momentum ? update_moment(params, params->momentum, position, options->momentum, gradient + decay)
                                : gradient + decay;
    const double steps = (double)params->step_state->steps, beta1 = options->beta1, beta2 = options->beta2;
    const double mean = update_moment(params, params->momentum, position, beta1, (1 - beta1) * gradient);
    const double variance = update_moment(params, params->variance, position, beta2, (1 - beta2) * gradient * gradient);
    return decay + mean / (1 - pow(beta1, steps)) / (sqrt(variance / (1 - pow(beta2, steps))) + options->epsilon);
}

static double round_to_dtype(affine_dtype dtype, double value)
{
    double stored;
    affine_store(&stored, dtype, 0, value);
    return affine_load(&stored, dtype, 0);
}

static void update_parameter(const affine_step_params *params, const affine_segment *segment, int64_t index)
{
    const int64_t position = segment->start + index;
    double value = affine_load(segment->data, params->dtype, index);
    if (params->master && round_to_dtype(params->dtype, params->master[position]) == value)
        value = params->master[position];
    value -= params->step_state->learning_rate * compute_update(params, position, value);
    if (params->master)
        value = params->master[position] = (float)value;
    affine_store(segment->data, params->dtype, index, value);
}

double affine_reference_norm(affine_matrix vector)
{
    long double sum = 0;
    for (int64_t i = 0; i < vector.columns; i++) {
        const long double value = affine_load(vector.data, vector.dtype, i);
        sum += value * value;
    }
    return (double)sqrtl(sum);
}

void affine_reference_step(const affine_step_params *params)
{
    params->step_state->steps++;
    for (int64_t i = 0; i < params->segment_count; i++)
        for (int64_t index = 0; index < params->segments[i].count; index++)
            update_parameter(params, &params->segments[i], index);
}
