#include "thread_pool.hpp"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>

namespace cgan::detail {

int get_cpu_count() {
    double cpu_count = std::max(1u, std::thread::hardware_concurrency());
#ifdef __linux__
    cpu_set_t affinity_mask;
    if (sched_getaffinity(0, sizeof affinity_mask, &affinity_mask) == 0) cpu_count = CPU_COUNT(&affinity_mask);
    // An unlimited quota is "max" in cgroup v2, which fails to parse as a number, and -1 in cgroup v1.
    double quota = 0, period = 0;
    if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
        std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
        std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) cpu_count = std::min(cpu_count, std::ceil(quota / period));
#endif
    return int(cpu_count);
}

ThreadPool::ThreadPool(int worker_count) {
    try {
        for (int i = 0; i < worker_count; ++i) workers_.emplace_back([this] { run_worker(); });
    } catch (...) {
        stop_workers();
        throw;
    }
}

void ThreadPool::parallel_for(std::size_t count, const std::function<void(std::size_t)>& function) {
    if (count == 0) return;
    Task task{function, count};
    std::unique_lock lock(mutex_);
    tasks_.push_back(&task);
    for (std::size_t i = 0; i < std::min(count - 1, workers_.size()); ++i) task_queued_.notify_one();
    while (task.next_index < task.count) run_iteration(task, lock);
    task_finished_.wait(lock, [&] { return task.running_count == 0; });
    if (task.exception) std::rethrow_exception(task.exception);
}

void ThreadPool::run_iteration(Task& task, std::unique_lock<std::mutex>& lock) {
    const std::size_t index = task.next_index++;
    if (task.next_index == task.count) tasks_.remove(&task);
    if (task.exception) return;
    ++task.running_count;
    lock.unlock();
    std::exception_ptr exception;
    try {
        task.function(index);
    } catch (...) {
        exception = std::current_exception();
    }
    lock.lock();
    if (exception) task.exception = exception;
    if (--task.running_count == 0) task_finished_.notify_all();
}

void ThreadPool::run_worker() {
    std::unique_lock lock(mutex_);
    while (true) {
        task_queued_.wait(lock, [&] { return is_stopping_ || !tasks_.empty(); });
        if (is_stopping_) return;
        tasks_.splice(tasks_.end(), tasks_, tasks_.begin());  // Round-robin between callers.
        run_iteration(*tasks_.back(), lock);
    }
}

void ThreadPool::stop_workers() {
    {
        const std::lock_guard lock(mutex_);
        is_stopping_ = true;
    }
    task_queued_.notify_all();
    for (std::thread& worker : workers_) worker.join();
}

}  // namespace cgan::detail
