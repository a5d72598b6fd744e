#include "cpu/cgroup.h"

#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *open_in_directory(const char *directory, const char *name)
{
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", directory, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* Returns integer field `index` of the file's first line, or 0 if it cannot be read. */
static double read_number(const char *directory, const char *name, int index)
{
    char line[64] = "", *rest = line;
    FILE *file = open_in_directory(directory, name);
    if (!file)
        return 0;
    const bool has_line = fgets(line, sizeof line, file) != NULL;
    fclose(file);
    long long number = 0;
    for (int i = 0; has_line && i <= index; i++)
        number = strtoll(rest, &rest, 10);
    return (double)number;
}

/* Returns the quota in cores, or INFINITY if unlimited ("max" in v2, -1 in v1). */
static double read_quota(const char *directory, bool is_v2)
{
    const double quota = read_number(directory, is_v2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    const double period = quota > 0 ? read_number(directory, is_v2 ? "cpu.max" : "cpu.cfs_period_us", is_v2) : 0;
    return period > 0 ? quota / period : INFINITY;
}

/* Visits every ancestor up to the mount root: a container often has its own cgroup mounted there, while `group` is the
 * host's path for it. */
static double find_min_quota(const char *root, char *group, bool is_v2)
{
    double min_quota = INFINITY;
    for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
        char directory[PATH_MAX];
        *end = '\0';
        if (snprintf(directory, sizeof directory, "%s/sys/fs/cgroup%s%s", root, is_v2 ? "" : "/cpu", group) <
            (int)sizeof directory)
            min_quota = fmin(min_quota, read_quota(directory, is_v2));
    }
    return min_quota;
}

static bool has_cpu_controller(char *controllers)
{
    while (controllers)
        if (strcmp(strsep(&controllers, ","), "cpu") == 0)
            return true;
    return false;
}

int affine_get_cgroup_cpu_limit(const char *root)
{
    FILE *groups = open_in_directory(root, "proc/self/cgroup");
    if (!groups)
        return INT_MAX;
    double cores = INT_MAX;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, groups)) { /* ID:CONTROLLERS:GROUP, with no controllers in v2 */
        char *group = line;
        line[strcspn(line, "\n")] = '\0';
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group)
            continue;
        const bool is_v2 = !controllers[0];
        if (is_v2 || has_cpu_controller(controllers))
            cores = fmin(cores, find_min_quota(root, group, is_v2));
    }
    fclose(groups);
    return (int)ceil(cores);
}
