// A persistent kernel: many ops in one launch, each cut into tasks that any work-group may take.
//
// Tasks are numbered through all the ops, and a work-group draws one number after another. Every op treats positions
// apart, so a task waits only until the ops that it reads have finished its own positions. The tail of one op thus
// overlaps the start of the next, and independent ops run side by side. A task waits only for lower numbers, which
// running work-groups hold, so no order of scheduling can deadlock.
//
// A task draws the next number as it nears its end, so that the trip to memory is hidden. Between two tasks, the last
// warp reports the old one, the first warp starts on the new one, and the others prefetch weights.
//
// counters: [0] is the next number, with a parity in its top bit. From [32] on come two tables [OPS][BATCH] of the
//           units done, for each op and position. A launch counts in the table of its parity, and clears the other.
// `ops`:    a record for each op, with the words below, then two for each wait (an op, and the units in one of its
//           positions), then one for each operand. clpool/compiler/source.py writes it.
enum { LENGTH, FUNCTION, UNITS, PER_TASK, TIMES, WEIGHTS_START, WEIGHTS_LINES, NEXT_START, NEXT_LINES, WAITS, FIRST_WAIT };
#define MOST_PREFETCHED 1024  // cache lines, by one task
#define DRAWING_THREAD 32
#define PREFETCHING_THREADS (THREADS - 64)

// In local memory, so that it takes no registers while a task runs.
typedef struct {
    global uint *counters, *done;
    uint drawn, rows, unused;
    uint op, record, first_number;  // every thread writes the same to these, and to `done`
    uint units, first_unit, end_unit, first_position, last_position;
} Task;
#define TASK ((local volatile Task *)(scratch - 128))

#undef THREAD
#undef FOR_OWN_SHARE
#undef ENTER_FUNCTION
#undef AWAIT_INPUTS
#undef DRAW_NEXT_TASK
#undef LEAVE_FUNCTION
#define THREAD own_thread
#define ENTER_FUNCTION const int own_thread = fresh(get_local_id(0)) % 1024; uint drawn = 0
#define AWAIT_INPUTS await_inputs(TASK, THREAD, (uint)group / TASK_TIMES * TASK_SIZE, TASK_SIZE, TASK_UNITS, rows)
#define DRAW_NEXT_TASK drawn = increment_if(get_local_id(0) == DRAWING_THREAD, TASK->counters)
#define LEAVE_FUNCTION if (get_local_id(0) == DRAWING_THREAD) TASK->drawn = drawn
// Only a task that holds part of a position may write to it, so a position's items go with its first unit.
#define FOR_OWN_SHARE(i, count)                                                               \
    if (group % TASK_TIMES == 0)                                                              \
        for (int i = CEIL(TASK->first_unit, TASK_UNITS) * (count) + THREAD,                   \
                 end = (TASK->last_position + 1) * (count); i < end; i += THREADS)

// An op's tasks share the work of bringing its weights, and those of the next op that has any, into the L2 cache.
INLINE void prefetch(global const char *weights, const uint at, const uint thread, const uint group, const uint groups) {
    const uint start = ops[at], end = min(ops[at + 1], groups * MOST_PREFETCHED);
    ROLLED for (uint line = group * PREFETCHING_THREADS + thread; line < end; line += groups * PREFETCHING_THREADS)
        prefetch_to_l2(weights + (size_t)(start + line) * 128);
}

// Each warp watches some of the ops, with a position to a lane.
INLINE void await_inputs(local volatile Task *task, const uint thread, const uint first_unit, const uint size,
                         const uint units, const uint rows) {
    const uint at = task->record, end_unit = min(first_unit + size, rows * units);
    const uint first = first_unit / units, last = (end_unit - 1) / units;
    if (thread == DRAWING_THREAD) {
        task->units = units, task->first_unit = first_unit, task->end_unit = end_unit;
        task->first_position = first, task->last_position = last;
        // This brings the next record into the constant cache.
        const uint next = at + ops[at + LENGTH];
        task->unused = ops[next + 16] + ops[next + 32];
    }
    ROLLED for (uint wait = thread / 32; wait < ops[at + WAITS]; wait += THREADS / 32) {
        global const uint *const done = task->done + ops[at + FIRST_WAIT + 2 * wait] * BATCH;
        const uint wanted = ops[at + FIRST_WAIT + 2 * wait + 1];
        ROLLED for (uint position = first + thread % 32; position <= last; position += 32)
            while (load_acquire(done + position) < wanted) {}
    }
    GROUP_BARRIER;
}

// Waits for the whole work-group, and then tells other work-groups of the task that it has done.
INLINE void end_task(local volatile Task *task) {
    const uint units = task->units, first_unit = task->first_unit, end_unit = task->end_unit;
    const uint thread = get_local_id(0), first = task->first_position, last = task->last_position;
    global uint *const done = task->done + task->op * BATCH;
    GROUP_BARRIER;
    if (thread >= THREADS - 32) {
        ROLLED for (uint position = first + thread % 32; position <= last; position += 32)
            add_release(done + position, min(end_unit, (position + 1) * units) - max(first_unit, position * units));
    }
}

// The kernel's body. RUN_TASK sees `function`, `operands`, `rows`, `group` and `groups`.
#define RUN_TASKS(RUN_TASK)                                                                    \
    if (get_local_id(0) == 0) {                                                                \
        TASK->counters = counters, TASK->rows = batch;                                         \
        TASK->drawn = increment_if(true, counters);                                            \
    }                                                                                          \
    barrier(CLK_LOCAL_MEM_FENCE);                                                              \
    uint op = 0, record = 0, first_number = 0;                                                 \
    ROLLED for (;;) {                                                                          \
        const uint drawn = from_first_lane(TASK->drawn), number = drawn & 0x7FFFFFFF, parity = drawn >> 31; \
        const int rows = from_first_lane(TASK->rows);                                          \
        uint groups = 0;                                                                       \
        ROLLED for (; op < OPS; op++, first_number += groups, record += ops[record + LENGTH]) { \
            groups = CEIL(rows * ops[record + UNITS], ops[record + PER_TASK]) * ops[record + TIMES]; \
            if (number < first_number + groups) break;                                         \
        }                                                                                      \
        if (op == OPS) {                                                                       \
            /* Each work-group draws one number too many, so the highest of those is the launch's last. */ \
            if (get_local_id(0) == 0 && number == first_number + get_num_groups(0) - 1) counters[0] = ~drawn & 0x80000000; \
            return;                                                                            \
        }                                                                                      \
        TASK->op = op, TASK->record = record, TASK->first_number = first_number;               \
        TASK->done = counters + 32 + parity * OPS * BATCH;                                     \
        const uint function = ops[record + FUNCTION], operands = record + FIRST_WAIT + 2 * ops[record + WAITS]; \
        const uint group = number - first_number, helper = fresh(get_local_id(0)) - 32;        \
        if (helper < PREFETCHING_THREADS) {                                                    \
            prefetch(own_weights, record + WEIGHTS_START, helper, group, groups);              \
            prefetch(own_weights, record + NEXT_START, helper, group, groups);                 \
            if (group == 0) ROLLED for (uint i = helper; i < BATCH; i += PREFETCHING_THREADS)  \
                counters[32 + ((parity ^ 1) * OPS + op) * BATCH + i] = 0;                      \
        }                                                                                      \
        RUN_TASK                                                                               \
        op = from_first_lane(TASK->op), record = from_first_lane(TASK->record);                \
        first_number = from_first_lane(TASK->first_number);                                    \
        end_task(TASK);                                                                        \
    }
