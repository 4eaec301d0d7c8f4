// Runs many stages in one launch, each spread over many work-groups: for batches so small that launches would cost
// more than the work.
//
// A work-group draws a ticket, which says which share of which stage it does, and waits until all the shares of
// earlier stages are done. Those tickets were drawn by work-groups that are already running, so no order of
// scheduling can deadlock. counts[0] is tickets drawn and counts[32] shares done; the last share clears both.
INLINE int draw_ticket(global uint *counts, local int *slot) {
    if (THREAD == 0) *slot = atomic_inc(counts);
    barrier(CLK_LOCAL_MEM_FENCE);
    return from_first_lane(*slot);
}

// While it waits, a work-group brings its part of the stage's weights into the shared cache.
INLINE void warm(global const char *weights, const uint bytes, const int group, const int groups) {
    for (uint at = (group * THREADS + THREAD) * 128; at < bytes; at += groups * THREADS * 128)
        __asm__ volatile("prefetch.global.L2 [%0];" :: "l"(weights + at));
}

INLINE void await_shares(global uint *counts, const uint wanted) {
    if (THREAD == 0) {
        uint done;
        do __asm__ volatile("ld.acquire.gpu.global.u32 %0,[%1];" : "=r"(done) : "l"(counts + 32) : "memory");
        while (done < wanted);
    }
    GROUP_BARRIER;
}

INLINE void hand_on(global uint *counts) {
    GROUP_BARRIER;
    if (THREAD == 0) {
        uint done;
        __asm__ volatile("atom.release.gpu.global.add.u32 %0,[%1],1;" : "=r"(done) : "l"(counts + 32) : "memory");
        if (done == get_num_groups(0) - 1) counts[0] = counts[32] = 0;
    }
}
