// A persistent kernel: many ops in one launch, each cut into tasks that any work-group may take.
//
// Tasks are numbered through all the ops, and a work-group draws one number after another. Every op treats positions
// apart, so a task waits only until the ops that it reads have finished its own positions. The tail of one op thus
// overlaps the start of the next, and independent ops run side by side. A task waits only for lower numbers, which
// running work-groups hold, so no order of scheduling can deadlock.
//
// counters: [0] is the next number, with a parity in its top bit. From [32] on come two tables [OPS][BATCH] of the
//           units done, for each op and position. A launch counts in the table of its parity, and clears the other.
// `ops`:    a record for each op, with the words below, then two for each wait (an op, and the units in one of its
//           positions), then one for each operand. clpool/compiler/source.py writes it.
enum { LENGTH, FUNCTION, UNITS, PER_TASK, TIMES, WEIGHTS_START, WEIGHTS_LINES, NEXT_START, NEXT_LINES, WAITS, FIRST_WAIT };
#define MOST_PREFETCHED 1024  // cache lines, by one task

// In local memory, so that it takes no registers while a task runs.
typedef struct {
    global uint *done;
    uint rows, op, record, first_number;  // of the op that the last task belonged to
    uint group, groups, first_unit, end_unit, first_position, last_position;
} Task;
#define TASK ((local volatile Task *)(scratch - 128))

#undef THREAD
#undef FOR_OWN_SHARE
#undef AWAIT_INPUTS
#undef ENTER_FUNCTION
#define THREAD own_thread
#define ENTER_FUNCTION const int own_thread = fresh(get_local_id(0)) % 1024
#define AWAIT_INPUTS await_inputs(TASK, THREAD)
// Only a task that holds part of a position may write to it, so a position's items go with its first unit.
#define FOR_OWN_SHARE(i, count)                                                               \
    if (group % ops[TASK->record + TIMES] == 0)                                               \
        for (int i = CEIL(TASK->first_unit, ops[TASK->record + UNITS]) * (count) + THREAD,    \
                 end = (TASK->last_position + 1) * (count); i < end; i += THREADS)

INLINE void draw_task(local volatile Task *task, global uint *counters, const uint rows) {
    const uint drawn = atomic_inc(counters), number = drawn & 0x7FFFFFFF;
    uint op = task->op, at = task->record, first = task->first_number, groups = 0;
    for (; op < OPS; op++, first += groups, at += ops[at + LENGTH]) {
        groups = CEIL(rows * ops[at + UNITS], ops[at + PER_TASK]) * ops[at + TIMES];
        if (number < first + groups) break;
    }
    task->op = op;
    if (op == OPS) {
        // Each work-group draws one number too many, so the highest of those is the launch's last.
        if (number == first + get_num_groups(0) - 1) counters[0] = ~drawn & 0x80000000;
        return;
    }
    const uint units = ops[at + UNITS], first_unit = (number - first) / ops[at + TIMES] * ops[at + PER_TASK];
    const uint end_unit = min(first_unit + ops[at + PER_TASK], rows * units);
    task->done = counters + 32 + (drawn >> 31) * OPS * BATCH;
    task->rows = rows, task->record = at, task->first_number = first;
    task->group = number - first, task->groups = groups;
    task->first_unit = first_unit, task->end_unit = end_unit;
    task->first_position = first_unit / units, task->last_position = (end_unit - 1) / units;
}

// An op's tasks share the work of bringing its weights, and those of the next op that has any, into the L2 cache.
INLINE void prefetch(global const char *weights, const uint start, const uint lines, const uint group, const uint groups) {
    const uint end = min(lines, groups * MOST_PREFETCHED);
    for (uint line = group * THREADS + get_local_id(0); line < end; line += groups * THREADS)
        prefetch_to_l2(weights + (size_t)(start + line) * 128);
}

INLINE void begin_task(local volatile Task *task, global uint *counters, global const char *weights) {
    const uint at = task->record, group = task->group, groups = task->groups;
    prefetch(weights, ops[at + WEIGHTS_START], ops[at + WEIGHTS_LINES], group, groups);
    prefetch(weights, ops[at + NEXT_START], ops[at + NEXT_LINES], group, groups);
    if (group == 0) {
        global uint *const other = counters + 32 + (task->done == counters + 32) * OPS * BATCH;
        for (uint i = get_local_id(0); i < BATCH; i += THREADS) other[task->op * BATCH + i] = 0;
    }
}

// Each warp watches some of the ops, with a position to a lane.
INLINE void await_inputs(local volatile Task *task, const uint thread) {
    const uint at = task->record, last = task->last_position;
    ROLLED for (uint wait = thread / 32; wait < ops[at + WAITS]; wait += THREADS / 32) {
        global const uint *const done = task->done + ops[at + FIRST_WAIT + 2 * wait] * BATCH;
        const uint wanted = ops[at + FIRST_WAIT + 2 * wait + 1];
        ROLLED for (uint position = task->first_position + thread % 32; position <= last; position += 32)
            while (load_acquire(done + position) < wanted) {}
    }
    GROUP_BARRIER;
}

// The first warp reports this task while the second draws the next.
INLINE void end_task(local volatile Task *task, global uint *counters) {
    const uint units = ops[task->record + UNITS], first_unit = task->first_unit, end_unit = task->end_unit;
    const uint thread = get_local_id(0), first = task->first_position, last = task->last_position, rows = task->rows;
    global uint *const done = task->done + task->op * BATCH;
    GROUP_BARRIER;
    if (thread < 32) {
        ROLLED for (uint position = first + thread; position <= last; position += 32)
            add_release(done + position, min(end_unit, (position + 1) * units) - max(first_unit, position * units));
    } else if (thread == 32) {
        draw_task(task, counters, rows);
    }
}

// The kernel's body. RUN_TASK sees `function`, `operands`, `rows`, `group` and `groups`.
#define RUN_TASKS(RUN_TASK)                                                                    \
    if (get_local_id(0) == 0) {                                                                \
        TASK->op = TASK->record = TASK->first_number = 0;                                      \
        draw_task(TASK, counters, batch);                                                      \
    }                                                                                          \
    ROLLED for (;;) {                                                                          \
        barrier(CLK_LOCAL_MEM_FENCE);                                                          \
        if (from_first_lane(TASK->op) == OPS) return;                                          \
        const uint record = from_first_lane(TASK->record), function = ops[record + FUNCTION];  \
        const uint operands = record + FIRST_WAIT + 2 * ops[record + WAITS];                   \
        const int rows = from_first_lane(TASK->rows);                                          \
        const int group = from_first_lane(TASK->group), groups = from_first_lane(TASK->groups); \
        begin_task(TASK, counters, own_weights);                                               \
        RUN_TASK                                                                               \
        end_task(TASK, counters);                                                              \
    }
