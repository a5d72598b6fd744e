/* The kernel interface. Each device has a kernel table, used by dispatch, the autotuner, tests and logging. */
#ifndef AFFINE_CORE_KERNEL_H
#define AFFINE_CORE_KERNEL_H

#include "core/problem.h"

AFFINE_BEGIN_C

typedef struct affine_device_state affine_device_state;
typedef struct affine_kernel affine_kernel;

/* The device properties that kernel selection may use. Plain data, so that tests can describe any GPU. */
typedef struct {
    int processor_count;         /* SMs, or CPU threads */
    int architecture;            /* CUDA: the loaded code's target (80 for sm_80), which may be older than the GPU */
    int compute_capability;      /* CUDA: the GPU's own, such as 86 */
    unsigned features;           /* device-specific feature bits */
    int64_t shared_memory_bytes; /* CUDA: maximum per thread block */
    int64_t l2_bytes;            /* L2 size: per GPU, or per CPU core */
    bool has_host_memory;        /* the host can dereference the device's pointers */
    bool is_asynchronous;        /* kernels are enqueued on a stream, and may still run when the call returns */
} affine_device_properties;

typedef enum {
    AFFINE_X_EXACT,
    AFFINE_X_INT8, /* each group's largest magnitude maps to 127 */
    AFFINE_X_E4M3  /* each group's largest magnitude maps to 448 */
} affine_x_quantization;

/* How a plan rounds its inputs before it multiplies them. Each rounding widens the reference's error bound for that
 * plan alone. All zeros means exact products. */
typedef struct {
    int w_rounding_count; /* roundings to a 16-bit x's dtype while a weight is dequantized, its scale's included */
    int x_rounding_count; /* roundings to a 16-bit x's dtype while x is normalized */
    affine_x_quantization x_quantization; /* only if the problem has quantize_activations */
    int x_group_size;                     /* columns, in w's stored order, that share a scale; 0 is the row */
} affine_input_rounding;

/* A kernel's configuration for one problem, computed once and cached. May be moved with memcpy. */
typedef struct affine_plan {
    affine_problem problem;
    const affine_kernel *kernel;
    int variant;            /* 0 is the kernel's default; the autotuner also tries the others */
    size_t workspace_bytes; /* workspace that `run` requires */
    affine_input_rounding input_rounding;
    /* For a frozen w, optional: enqueues its conversion to the `packed_weight_bytes` at operands->packed_w, and reads
     * no other operand. Every plan with the same function packs a given w alike, so they all share one copy. */
    affine_status (*pack_weight)(affine_device_state *device, const struct affine_plan *plan,
                                 const affine_operands *operands);
    size_t packed_weight_bytes;
    struct affine_plan *inner; /* optional: an array of plans from malloc that `run` runs, released with this one */
    int inner_count;
    char detail[64];    /* description of the variant, such as "tile 128x128, split 4" */
    uint64_t state[64]; /* kernel-private; zeroed before `plan` is called */
} affine_plan;

/* Casts plan->state to `type *`. Fails to compile if the type is too large. */
#define AFFINE_STATE(type, plan)                                                                                       \
    ((type *)(plan)->state + 0 * sizeof(char[sizeof(type) <= sizeof(plan)->state ? 1 : -1]))

/* What a problem may require beyond y = x w^T. A feature that is added to affine_problem gets a new bit, which no
 * existing kernel declares. */
enum {
    AFFINE_CAPABILITY_F32 = 1 << AFFINE_F32, /* x has this dtype */
    AFFINE_CAPABILITY_F16 = 1 << AFFINE_F16,
    AFFINE_CAPABILITY_BF16 = 1 << AFFINE_BF16,
    AFFINE_CAPABILITY_F64 = 1 << AFFINE_F64,
    AFFINE_CAPABILITY_QUANTIZED = 1 << 8, /* such a kernel's `supports` says whether it also takes a dense w */
    AFFINE_CAPABILITY_SCALE = 1 << 9,
    AFFINE_CAPABILITY_GATE_LAYOUTS = 1 << 10, /* other than AFFINE_GATE_FIRST */
    AFFINE_CAPABILITY_NORM = 1 << 11,
    AFFINE_CAPABILITY_MATRIX_BIAS = 1 << 12,
    AFFINE_CAPABILITY_RAGGED = 1 << 13,
    AFFINE_CAPABILITY_BATCH_INVARIANT = 1 << 14,
    AFFINE_CAPABILITY_TRANSPOSED_EPILOGUE = 1 << 15, /* w_transposed with an epilogue other than a residual */
    AFFINE_CAPABILITY_F32_OUTPUT = 1 << 16,          /* y and the residual are f32, and x is f16 or bf16 */
    AFFINE_CAPABILITY_MIXED_DTYPES = 1 << 17,        /* any other operand dtype that differs from x's */
    AFFINE_CAPABILITY_GROUPS = 1 << 18,
    AFFINE_CAPABILITY_TRANSPOSES = 1 << 19,
    AFFINE_CAPABILITY_BIAS = 1 << 20,
    AFFINE_CAPABILITY_ACTIVATION = 1 << 21,
    AFFINE_CAPABILITY_GATE = 1 << 22,
    AFFINE_CAPABILITY_RESIDUAL = 1 << 23,
    AFFINE_CAPABILITY_PREACTIVATION = 1 << 24,
    AFFINE_CAPABILITY_SHARED_X = 1 << 25, /* there are groups, and x's group_stride is 0 */

    /* Abbreviations. Never add a bit to one: that would declare it for every kernel that uses it. */
    AFFINE_CAPABILITIES_16_BIT = AFFINE_CAPABILITY_F16 | AFFINE_CAPABILITY_BF16 | AFFINE_CAPABILITY_F32_OUTPUT,
    AFFINE_CAPABILITIES_FLOAT = AFFINE_CAPABILITIES_16_BIT | AFFINE_CAPABILITY_F32 | AFFINE_CAPABILITY_F64,
    AFFINE_CAPABILITIES_FORWARD = AFFINE_CAPABILITY_GROUPS | AFFINE_CAPABILITY_BIAS | AFFINE_CAPABILITY_ACTIVATION |
                                  AFFINE_CAPABILITY_GATE | AFFINE_CAPABILITY_RESIDUAL | AFFINE_CAPABILITY_PREACTIVATION,
    AFFINE_CAPABILITIES_FORWARD_BACKWARD = AFFINE_CAPABILITIES_FORWARD | AFFINE_CAPABILITY_TRANSPOSES,
};

struct affine_kernel {
    const char *name;
    affine_backend backend;
    unsigned capabilities;
    int variant_count; /* at least 1; not every variant exists for every problem */
    /* CUDA: the compute capability of the hardware on which the kernel has passed its tests, or 0. */
    int verified_compute_capability;
    /* The largest tile size in each dimension. Tests derive their edge cases from it. */
    struct {
        int m, n, k;
    } tile;
    /* Any limits that `capabilities` cannot express, regardless of speed. Call affine_kernel_supports. Pure; optional.
     */
    bool (*supports)(const affine_problem *problem, const affine_device_properties *properties);
    /* Completes a plan whose problem, kernel and variant are set. Returns AFFINE_ERROR_UNSUPPORTED if the variant does
     * not exist for the problem. May be called during graph capture. Holds no resources after a failure. Optional. */
    affine_status (*plan)(affine_device_state *device, affine_plan *plan);
    /* Runs or enqueues the GEMM, without allocating or synchronizing. AFFINE_ERROR_UNSUPPORTED means that no output was
     * written and the planner should try the next variant or kernel. */
    affine_status (*run)(affine_device_state *device, const affine_plan *plan, const affine_operands *operands);
    /* Frees the resources that `plan` created. Enqueued launches and captured graphs must remain valid. Optional. */
    void (*release)(affine_plan *plan);
};

/* One entry of a device's ordered heuristic list. The planner selects the first entry that applies to the problem and
 * whose kernel supports and can plan it. */
typedef struct {
    const affine_kernel *kernel;
    bool (*is_applicable)(const affine_problem *problem,
                          const affine_device_properties *properties); /* pure; NULL always applies */
    const char *reason;
} affine_heuristic;

/* Whether the entry's kernel supports the problem, and its condition holds. A batch-invariant problem is judged at a
 * fixed row count, so that m cannot change its kernel. Pure. */
bool affine_is_applicable(const affine_heuristic *heuristic, const affine_problem *problem,
                          const affine_device_properties *properties);
/* Returns the first matching entry at or after `heuristics`, or NULL. A NULL reason terminates the list. Pure. */
const affine_heuristic *affine_match_heuristic(const affine_heuristic *heuristics, const affine_problem *problem,
                                               const affine_device_properties *properties, affine_backend backend);

/* The capabilities that a kernel needs for this problem. */
unsigned affine_get_required_capabilities(const affine_problem *problem);
/* Whether the kernel computes the problem correctly on this device. Pure. */
bool affine_kernel_supports(const affine_kernel *kernel, const affine_problem *problem,
                            const affine_device_properties *properties);

/* Creates the plan for one kernel variant. AFFINE_ERROR_UNSUPPORTED if it cannot run the problem. */
affine_status affine_plan_create(affine_device_state *device, const affine_kernel *kernel, int variant,
                                 const affine_problem *problem, affine_plan *plan);
/* For a kernel's `plan` function: reports that plan->variant does not exist for the problem. */
affine_status affine_fail_unknown_variant(const affine_plan *plan);
/* Reserves the plan's workspace and runs its kernel. */
affine_status affine_plan_run(affine_device_state *device, const affine_plan *plan, affine_operands operands);
/* Frees the plan's resources and sets plan->kernel to NULL. Idempotent. */
void affine_plan_release(affine_plan *plan);

AFFINE_END_C
#endif
