/* Synthetic operands for one problem, on which plans are verified and timed. */
#ifndef AFFINE_DISPATCH_TUNING_OPERANDS_H
#define AFFINE_DISPATCH_TUNING_OPERANDS_H

#include "dispatch/blocked_plan.h"

typedef struct affine_tuning_operands affine_tuning_operands;

/* Creates seeded random data with the problem's strides and alignments. With `is_timed`, there are enough copies of w
 * to time it from a cold cache. Destroy *tuning even after a failure. */
affine_status affine_tuning_operands_create(affine_device_state *device, const affine_problem *problem, bool is_timed,
                                            affine_tuning_operands **tuning);
void affine_tuning_operands_destroy(affine_tuning_operands *tuning);
/* Runs the plan `run_count` times back to back, and compares sampled outputs with the reference. A mismatch is
 * AFFINE_ERROR_DEVICE. */
affine_status affine_verify_plan(affine_tuning_operands *tuning, const affine_blocked_plan *plan, int run_count);
/* Measures the mean time per call. On entry *seconds is an estimate that sets the call count; 0 times a single call. */
affine_status affine_time_plan(affine_tuning_operands *tuning, const affine_blocked_plan *plan, double *seconds);

#endif
