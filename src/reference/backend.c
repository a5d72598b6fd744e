#include "reference/backend.h"

#include "core/gradient_scale.h"
#include "reference/reference.h"

#include <math.h>

static affine_status run_gemm(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    (void)device;
    const affine_problem *problem = &plan->problem;
    const int half_count = !affine_has_operand(&problem->preactivation) ? 0 : problem->gated ? 2 : 1;
    for (int64_t group = 0; group < problem->groups; group++) {
        const affine_row_range rows = affine_get_group_rows(problem, operands, group);
        for (int64_t i = rows.start; i < rows.end; i++) {
            for (int64_t j = 0; j < problem->n; j++) {
                const affine_reference_output expected =
                    affine_compute_reference(problem, operands, group, i, j, (affine_tolerance){0});
                affine_store(operands->y, problem->y.dtype, affine_get_offset(&problem->y, group, i, j),
                             expected.y.value);
                for (int half = 0; half < half_count; half++)
                    affine_store(operands->preactivation, problem->preactivation.dtype,
                                 affine_get_offset(&problem->preactivation, group, i,
                                                   affine_get_preactivation_column(problem, j, half)),
                                 expected.z[half].value);
            }
        }
    }
    return AFFINE_OK;
}

const affine_kernel affine_cpu_reference = {
    .name = "reference",
    .backend = AFFINE_BACKEND_REFERENCE,
    .tile = {.m = 2, .n = 2, .k = 2},
    .capabilities = ~0U, /* It defines what each capability means. */
    .variant_count = 1,
    .run = run_gemm,
};

static double load_element(affine_matrix matrix, int64_t row, int64_t column)
{
    return affine_load(matrix.data, matrix.dtype, row * matrix.row_stride + column);
}

static void store_element(affine_matrix matrix, int64_t row, int64_t column, double value)
{
    affine_store(matrix.data, matrix.dtype, row * matrix.row_stride + column, value);
}

void affine_reference_activate(affine_activation activation, affine_matrix x, affine_matrix y)
{
    for (int64_t i = 0; i < x.rows; i++)
        for (int64_t j = 0; j < x.columns; j++)
            store_element(y, i, j, affine_reference_activation(activation, load_element(x, i, j)));
}

static double compute_grad_z(const affine_gradient_params *params, int64_t row, int64_t feature)
{
    const int64_t column =
        params->gate_layout == AFFINE_GATE_INTERLEAVED ? feature / 2 : feature % params->grad_y.columns;
    const int64_t gate = affine_get_gradient_feature(params, column, false),
                  up = affine_get_gradient_feature(params, column, true);
    const double grad_y = load_element(params->grad_y, row, column);
    if (feature == up)
        return grad_y * affine_reference_activation(params->activation, load_element(params->z, row, gate));
    const double gradient = params->gated ? grad_y * load_element(params->z, row, up) : grad_y;
    if (params->activation == AFFINE_ACTIVATION_NONE)
        return gradient;
    return affine_reference_activation_backward(params->activation, load_element(params->z, row, gate), gradient);
}

static float find_finite_maximum(const affine_gradient_params *params)
{
    float maximum = 0;
    for (int64_t row = 0; row < params->grad_z.rows; row++)
        for (int64_t feature = 0; feature < params->grad_z.columns; feature++)
            maximum = affine_update_finite_maximum(maximum, (float)compute_grad_z(params, row, feature));
    return maximum;
}

void affine_reference_gradient(const affine_gradient_params *params)
{
    const int grad_y_exponent = affine_load_scale_exponent(params->grad_y_exponent);
    if (params->grad_z_exponent)
        *params->grad_z_exponent = affine_update_scale_exponent(find_finite_maximum(params), grad_y_exponent);
    const int grad_z_exponent = affine_load_scale_exponent(params->grad_z_exponent);
    const int64_t rows = params->grad_y.rows / params->groups,
                  weight_rows = params->grad_y.columns * (params->gated ? 2 : 1);
    for (int64_t group = 0; group < params->groups; group++) {
        for (int64_t feature = 0; feature < weight_rows; feature++) {
            long double sum = 0;
            for (int64_t row = group * rows; row < (group + 1) * rows; row++) {
                const double value = ldexp(compute_grad_z(params, row, feature), -grad_y_exponent);
                sum += value;
                if (params->grad_z.data)
                    store_element(params->grad_z, row, feature, ldexp(value, grad_z_exponent));
            }
            if (params->grad_bias.data)
                store_element(
                    params->grad_bias, group, feature,
                    (double)(params->accumulate ? load_element(params->grad_bias, group, feature) + sum : sum));
        }
    }
}

/* Each returns the row's summed loss, and writes its gradient divided by `divisor`. */
static double compute_squared_error(const affine_loss_params *params, int64_t row, double divisor)
{
    long double sum = 0;
    for (int64_t j = 0; j < params->y.columns; j++) {
        const double error = load_element(params->y, row, j) - load_element(params->target, row, j);
        sum += error * error;
        if (params->grad_y.data)
            store_element(params->grad_y, row, j, 2 * error / divisor);
    }
    return (double)sum;
}

static double compute_cross_entropy(const affine_loss_params *params, int64_t row, double divisor)
{
    const int64_t class_count = params->y.columns, label = (int64_t)affine_load_class_target(&params->target, row);
    if (affine_is_ignored_row(&params->target, row)) {
        for (int64_t j = 0; j < class_count && params->grad_y.data; j++)
            store_element(params->grad_y, row, j, 0);
        return 0;
    }
    double max_logit = -INFINITY;
    long double sum = 0;
    for (int64_t j = 0; j < class_count; j++)
        max_logit = fmax(max_logit, load_element(params->y, row, j));
    for (int64_t j = 0; j < class_count; j++)
        sum += exp(load_element(params->y, row, j) - max_logit);
    const double loss = log((double)sum) - (load_element(params->y, row, label) - max_logit);
    for (int64_t j = 0; j < class_count && params->grad_y.data; j++)
        store_element(params->grad_y, row, j,
                      (exp(load_element(params->y, row, j) - max_logit) / (double)sum - (j == label)) / divisor);
    return loss;
}

void affine_reference_loss(const affine_loss_params *params)
{
    const bool is_mse = params->kind == AFFINE_LOSS_MSE;
    const int64_t count = is_mse ? params->y.rows * params->y.columns : affine_count_targets(&params->target, 0, 1);
    const double divisor = (double)count / params->scale;
    long double sum = 0;
    for (int64_t row = 0; row < params->y.rows; row++)
        sum += (is_mse ? compute_squared_error : compute_cross_entropy)(params, row, divisor);
    if (params->loss.data)
        store_element(params->loss, 0, 0, count > 0 ? (double)sum / divisor : NAN);
}
