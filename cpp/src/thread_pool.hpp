// A thread pool for parallel loops. The calling thread also runs iterations, and concurrent loops share the workers.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

namespace cgan::detail {

// Returns the number of CPUs available to this process, limited by its affinity mask and its cgroup quota.
int get_cpu_count();

class ThreadPool {
  public:
    explicit ThreadPool(int worker_count);
    ~ThreadPool() { stop_workers(); }

    // Calls function(0) to function(count - 1) on this thread and the workers. If a call throws, skips the remaining
    // indices and rethrows the exception after the running calls have returned.
    void parallel_for(std::size_t count, const std::function<void(std::size_t)>& function);

  private:
    struct Task {
        const std::function<void(std::size_t)>& function;
        std::size_t count, next_index = 0, running_count = 0;
        std::exception_ptr exception = nullptr;
    };

    void run_iteration(Task& task, std::unique_lock<std::mutex>& lock);
    void run_worker();
    void stop_workers();

    std::mutex mutex_;
    std::condition_variable task_queued_, task_finished_;
    std::list<Task*> tasks_;  // The tasks that have iterations left to start.
    bool is_stopping_ = false;
    std::vector<std::thread> workers_;
};

}  // namespace cgan::detail
