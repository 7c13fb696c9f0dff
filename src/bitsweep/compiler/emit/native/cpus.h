/* How many threads the process can run at once, and where. It needs _GNU_SOURCE. */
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

/* The quota of a group above the process's holds for it too. A container may see its own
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

static int allowed_cpus(void) {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) ? INT_MAX : CPU_COUNT(&allowed);
}

/* `count`, or fewer if the process's affinity or its cgroups give it fewer CPUs. */
static int usable_threads(int count) {
  if (allowed_cpus() < count) count = allowed_cpus();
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

#define CPU_FOLDER SYSTEM_ROOT "/sys/devices/system/cpu/cpu%d/"
enum { NO_CPU = -1, MOST_NODES = 64 };

/* From a file like "0-3,8". The set is empty if there is none. */
static cpu_set_t listed_cpus(const char *path_format, int number) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, path_format, number);
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  FILE *file = fopen(path, "re");
  for (unsigned first, last; file && fscanf(file, "%u", &first) == 1; fgetc(file)) {
    if (fscanf(file, "-%u", &last) != 1) last = first;
    for (unsigned cpu = first; cpu <= last && cpu < CPU_SETSIZE; ++cpu) CPU_SET(cpu, &cpus);
  }
  if (file) fclose(file);
  return cpus;
}

static cpu_set_t node_of(int cpu) {
  cpu_set_t cpus;
  for (int node = 0; node < MOST_NODES; ++node) {
    cpus = listed_cpus(SYSTEM_ROOT "/sys/devices/system/node/node%d/cpulist", node);
    if (CPU_ISSET(cpu, &cpus)) break;
  }
  return cpus;
}

static int first_in_both(const cpu_set_t *some, cpu_set_t others) {
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
    if (CPU_ISSET(cpu, some) && CPU_ISSET(cpu, &others)) return cpu;
  return NO_CPU;
}

/* Gives each thread a physical core that is close to the last one's. */
typedef struct { cpu_set_t vacant; int last; } Placement;

static Placement placement_from(int cpu) {
  Placement placement = {.last = cpu};
  if (sched_getaffinity(0, sizeof placement.vacant, &placement.vacant)) placement.last = NO_CPU;
  return placement;
}

/* One that shares the last-level cache, or else the NUMA node. NO_CPU once every core is taken. */
static int next_core(Placement *placement) {
  const int last = placement->last;
  if (last == NO_CPU) return NO_CPU;
  cpu_set_t *vacant = &placement->vacant, taken = listed_cpus(CPU_FOLDER "topology/thread_siblings_list", last);
  /* Where the system does not show its cores, its scheduler knows best. */
  if (!CPU_COUNT(&taken)) return placement->last = NO_CPU;
  CPU_AND(&taken, &taken, vacant);
  CPU_XOR(vacant, vacant, &taken);
  int cpu = first_in_both(vacant, listed_cpus(CPU_FOLDER "cache/index3/shared_cpu_list", last));
  if (cpu == NO_CPU) cpu = first_in_both(vacant, node_of(last));
  if (cpu == NO_CPU) cpu = first_in_both(vacant, *vacant);
  return placement->last = cpu;
}

/* The thread is not pinned: it stays there until the scheduler finds that core busy. */
static void move_to_cpu(int cpu) {
  cpu_set_t allowed, chosen;
  if (cpu == NO_CPU || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  CPU_ZERO(&chosen);
  CPU_SET(cpu, &chosen);
  if (!sched_setaffinity(0, sizeof chosen, &chosen)) sched_setaffinity(0, sizeof allowed, &allowed);
}
