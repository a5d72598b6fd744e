/* Gradients and optimizer state, in flat vectors, for the parameters of a list that are not frozen. */
#ifndef AFFINE_TRAIN_OPTIMIZER_H
#define AFFINE_TRAIN_OPTIMIZER_H

#include "train/parameters.h"

typedef enum {
    AFFINE_VECTOR_GRADIENT,
    AFFINE_VECTOR_MOMENTUM,
    AFFINE_VECTOR_VARIANCE,
    AFFINE_VECTOR_MASTER,
    AFFINE_VECTOR_COUNT
} affine_state_vector;

typedef struct {
    bool is_trained;
    int64_t start;      /* in each vector */
    int64_t first_step; /* the run's step count when the parameter was unfrozen: AdamW's bias correction starts there */
} affine_parameter_slot;

/* Adjacent parameters with one dtype and one first step, which one kernel updates. Most trainers have one group. */
typedef struct {
    affine_step_params params;
    int64_t first_step;
} affine_parameter_group;

typedef struct affine_optimizer_state {
    affine_trainer_options options; /* with the current learning rate */
    affine_parameter_slot *slots;   /* one per parameter */
    affine_parameter_group *groups;
    int64_t group_count;
    int64_t step_count; /* of the run, if there is no group to hold it on the device */

    affine_deallocator deallocator;
    void *memory;                       /* the device allocation that everything below points into */
    void *vectors[AFFINE_VECTOR_COUNT]; /* NULL if not needed */
    double *gradient_norm;
    affine_tensor gradients; /* the first vector */

    bool is_captured;                       /* a graph may refer to `memory` */
    struct affine_optimizer_state *retired; /* earlier states that a graph may refer to */
} affine_optimizer_state;

/* Creates a state of zeros, at step `step_count` of the run. `first_steps` has an element per parameter, or is NULL for
 * zeros. `dtype` is the layers'. Synchronous. */
affine_status affine_optimizer_create(affine_context *context, const affine_trainer_options *options,
                                      affine_dtype dtype, const affine_parameter_list *parameters,
                                      const int64_t *first_steps, int64_t step_count, affine_optimizer_state **state);
void affine_optimizer_destroy(affine_optimizer_state *state);
/* Installs `replacement` in `*state`, which may be NULL, and points the parameters' gradients into it. */
void affine_optimizer_replace(affine_optimizer_state **state, affine_optimizer_state *replacement,
                              const affine_parameter_list *parameters);
/* If a parameter was frozen or unfrozen, replaces the state by one that keeps the values of the others. */
affine_status affine_optimizer_apply_freezing(affine_context *context, affine_optimizer_state **state,
                                              const affine_parameter_list *parameters);

/* Views a trained parameter's part of a vector. The data is NULL if it has none. */
affine_tensor affine_optimizer_get_view(const affine_optimizer_state *state, const affine_parameter_list *parameters,
                                        int64_t index, affine_state_vector vector);

/* These three are synchronous. */
affine_status affine_optimizer_get_step_count(affine_context *context, const affine_optimizer_state *state,
                                              int64_t *step_count);
affine_status affine_optimizer_set_step_count(affine_context *context, affine_optimizer_state *state,
                                              int64_t step_count);
affine_status affine_optimizer_set_learning_rate(affine_context *context, affine_optimizer_state *state,
                                                 double learning_rate);

affine_status affine_optimizer_run_step(affine_context *context, const affine_optimizer_state *state);

#endif
