// Shows ThreadSanitizer the hand-overs that happen inside libtbb, which is not instrumented.
//
// oneTBB's own nodes submit tasks from its headers, where nothing can be annotated. So in this
// build the linker sends every call of these entry points here; see cmake/sanitizers.cmake.
#ifdef __SANITIZE_THREAD__

#include "platform/sanitizer.hpp"
#include "tbb_private/task.hpp"

// The entry points are named as the linker knows them.
#define REAL(name) asm("__real__ZN3tbb6detail2r1" name)
#define WRAP(name) asm("__wrap__ZN3tbb6detail2r1" name)
#define SUBMIT "6submitERNS0_2d14taskERNS2_18task_group_contextEPNS1_5arenaEm"
#define SPAWN "5spawnERNS0_2d14taskERNS2_18task_group_contextE"
#define MAIL "5spawnERNS0_2d14taskERNS2_18task_group_contextEt"
#define ENQUEUE "7enqueueERNS0_2d14taskERNS2_18task_group_contextEPNS2_15task_arena_baseE"
#define EXECUTE "7executeERNS0_2d115task_arena_baseERNS2_13delegate_baseE"
#define ALLOCATE "8allocateERPNS0_2d117small_object_poolEm"
#define TASK_ALLOCATE "8allocateERPNS0_2d117small_object_poolEmRKNS2_14execution_dataE"
#define DEALLOCATE "10deallocateERNS0_2d117small_object_poolEPvmRKNS2_14execution_dataE"
#define ALIGNED_ALLOCATE "22cache_aligned_allocateEm"
#define ALIGNED_DEALLOCATE "24cache_aligned_deallocateEPv"
#define VERTEX "27get_thread_reference_vertexEPNS0_2d126wait_tree_vertex_interfaceE"

namespace pytbbobs::tbb_private {

using Context = tbb::task_group_context;
using Vertex = d1::wait_tree_vertex_interface;

// Whoever runs a task sees what its submitter did.
class AnnotatedTask final : public d1::task {
  public:
    static d1::task& around(d1::task& inner) {
        auto* task = new AnnotatedTask(inner);
        tsan_release(task);
        return *task;
    }

  private:
    explicit AnnotatedTask(d1::task& inner) : inner_(inner) {}
    d1::task& unwrap() {
        tsan_acquire(this);
        return std::unique_ptr<AnnotatedTask>(this)->inner_;
    }
    d1::task* execute(d1::execution_data& data) override { return unwrap().execute(data); }
    d1::task* cancel(d1::execution_data& data) override { return unwrap().cancel(data); }

    d1::task& inner_;
};

void real_submit(d1::task&, Context&, r1::arena*, std::uintptr_t) REAL(SUBMIT);
void submit(d1::task&, Context&, r1::arena*, std::uintptr_t) WRAP(SUBMIT);
void submit(d1::task& task, Context& context, r1::arena* arena, std::uintptr_t critical) {
    real_submit(AnnotatedTask::around(task), context, arena, critical);
}

void real_spawn(d1::task&, Context&) REAL(SPAWN);
void spawn(d1::task&, Context&) WRAP(SPAWN);
void spawn(d1::task& task, Context& context) { real_spawn(AnnotatedTask::around(task), context); }

void real_mail(d1::task&, Context&, d1::slot_id) REAL(MAIL);
void mail(d1::task&, Context&, d1::slot_id) WRAP(MAIL);
void mail(d1::task& task, Context& context, d1::slot_id slot) {
    real_mail(AnnotatedTask::around(task), context, slot);
}

void real_enqueue(d1::task&, Context&, d1::task_arena_base*) REAL(ENQUEUE);
void enqueue(d1::task&, Context&, d1::task_arena_base*) WRAP(ENQUEUE);
void enqueue(d1::task& task, Context& context, d1::task_arena_base* arena) {
    real_enqueue(AnnotatedTask::around(task), context, arena);
}

// A full arena has another thread make the call.
struct AnnotatedCall final : d1::delegate_base {
    explicit AnnotatedCall(d1::delegate_base& inner) : inner(inner) {}
    bool operator()() const override {
        tsan_acquire(this);
        bool result = inner();
        tsan_release(this);
        return result;
    }
    d1::delegate_base& inner;
};

void real_execute(d1::task_arena_base&, d1::delegate_base&) REAL(EXECUTE);
void execute(d1::task_arena_base&, d1::delegate_base&) WRAP(EXECUTE);
void execute(d1::task_arena_base& arena, d1::delegate_base& inner) {
    AnnotatedCall call(inner);
    tsan_release(&call);
    real_execute(arena, call);
    tsan_acquire(&call);
}

// libtbb's pools pass memory between threads unseen, so these use the sanitizer's own allocator.
constexpr std::align_val_t alignment{128};

void* allocate(d1::small_object_pool*&, std::size_t) WRAP(ALLOCATE);
void* allocate(d1::small_object_pool*& pool, std::size_t size) {
    static char unused;
    pool = reinterpret_cast<d1::small_object_pool*>(&unused);
    return operator new(size, alignment);
}

void* allocate(d1::small_object_pool*&, std::size_t, const d1::execution_data&) WRAP(TASK_ALLOCATE);
void* allocate(d1::small_object_pool*& pool, std::size_t size, const d1::execution_data&) {
    return allocate(pool, size);
}

void deallocate(d1::small_object_pool&, void*, std::size_t, const d1::execution_data&)
    WRAP(DEALLOCATE);
void deallocate(d1::small_object_pool&, void* memory, std::size_t, const d1::execution_data&) {
    operator delete(memory, alignment);
}

void* aligned_allocate(std::size_t) WRAP(ALIGNED_ALLOCATE);
void* aligned_allocate(std::size_t size) { return operator new(size, alignment); }

void aligned_deallocate(void*) WRAP(ALIGNED_DEALLOCATE);
void aligned_deallocate(void* memory) { operator delete(memory, alignment); }

// libtbb would count a graph's tasks for each thread, and pass on only the first and the last.
Vertex* thread_vertex(Vertex*) WRAP(VERTEX);
Vertex* thread_vertex(Vertex* vertex) { return vertex; }

} // namespace pytbbobs::tbb_private

#endif
