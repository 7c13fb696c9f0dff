/* How many threads the process can run at once. It needs _GNU_SOURCE. */
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#ifndef SYSTEM_ROOT
#define SYSTEM_ROOT ""
#endif

/* Returns how many of the two numbers the file has. */
static int read_numbers(const char *folder, const char *name, long long *first, long long *second) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  const int count = fscanf(file, "%lld %lld", first, second);
  fclose(file);
  return count;
}

/* In whole CPUs. No limit is "max" in version 2 of cgroups, and -1 in version 1. */
static long long quota_in(const char *folder) {
  long long quota, period, unused;
  const int is_stated = read_numbers(folder, "cpu.max", &quota, &period) == 2 ||
                        (read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused) == 1 &&
                         read_numbers(folder, "cpu.cfs_period_us", &period, &unused) == 1);
  return is_stated && quota > 0 && period > 0 ? quota / period : INT_MAX;
}

/* The quota of a group above the process's own holds for it too. A container may see its own
 * group as the top one. */
static int within_quotas(int count, const char *mount, const char *group) {
  char folder[PATH_MAX + 256];
  snprintf(folder, sizeof folder, "%s%s", mount, group);
  for (;;) {
    const long long quota = quota_in(folder);
    if (quota < count) count = (int)quota;
    char *slash = strrchr(folder + strlen(mount), '/');
    if (!slash) return count;
    *slash = 0;
  }
}

/* `count`, or fewer if the process's affinity or its cgroups give it fewer CPUs. */
static int usable_threads(int count) {
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) < count) count = CPU_COUNT(&allowed);
  FILE *groups = fopen(SYSTEM_ROOT "/proc/self/cgroup", "re");
  /* Each line is number:controllers:group. */
  for (char line[PATH_MAX]; groups && fgets(line, sizeof line, groups);) {
    char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : NULL;
    if (!group) continue;
    const int is_unified = group == controllers + 1;
    group[strcspn(group, "\n")] = 0;
    *controllers = *group = ',';
    const char *cpu = strstr(controllers, ",cpu,");
    if (is_unified) count = within_quotas(count, SYSTEM_ROOT "/sys/fs/cgroup", group + 1);
    else if (cpu && cpu < group) count = within_quotas(count, SYSTEM_ROOT "/sys/fs/cgroup/cpu", group + 1);
  }
  if (groups) fclose(groups);
  return count < 1 ? 1 : count;
}
