/* The CPU quota that cgroups impose on this process. */
#ifndef AFFINE_CPU_CGROUP_H
#define AFFINE_CPU_CGROUP_H

/* Returns the minimum CPU quota over this process's cgroups (v1 or v2) and their ancestors, in cores, rounded up, or
 * INT_MAX if none is set. `root` is a prefix for /proc and /sys: "" except in tests. */
int affine_get_cgroup_cpu_limit(const char *root);

#endif
