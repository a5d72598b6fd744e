/* Runs a context's calls under global-mode graph capture on a GPU, and directly on the CPU. */
#ifndef AFFINE_TESTS_DISPATCH_CAPTURE_H
#define AFFINE_TESTS_DISPATCH_CAPTURE_H

#include "support/test.h"

/* Creates a context on test_device. On a GPU its stream can be captured. */
affine_context *test_create_capturable_context(affine_context_options options);
void test_begin_capture(void);
/* Ends the capture, launches the graph and waits for it. Returns its node count, or 0 on the CPU. */
size_t test_end_capture_and_launch(void);

#endif
