// An evaluator in the shape that Leela-style searches expect: forward with a callback, can_issue and join.
// It is an example to copy and change, for a network with one input. C++11, MIT licence.
#ifndef CLPOOL_EVALUATOR_HPP
#define CLPOOL_EVALUATOR_HPP

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "../c/clpool.h"

class Evaluator {
public:
    // It runs exactly once, usually on the evaluator's own thread. The reply is null if the request failed.
    using Callback = std::function<void(const clpool_reply *)>;

    Evaluator(const char *address, size_t max_outstanding) {
        if (clpool_connect(&client_, address, nullptr)) refuse(clpool_error(&client_));
        network_ = clpool_find(&client_, nullptr);
        if (!network_ || network_->input_count != 1) refuse("expected a server of one network, with one input");
        max_outstanding_ = std::min<size_t>(max_outstanding, client_.max_rows);
        receiver_ = std::thread([this] { receive(); });
    }

    ~Evaluator() {
        {
            std::lock_guard<std::mutex> lock(mutex_);
            closing_ = true;
        }
        sent_.notify_one();
        receiver_.join();
        clpool_close(&client_);
    }

    const clpool_network &network() const { return *network_; }

    // Whether forward would return without waiting.
    bool can_issue() {
        std::lock_guard<std::mutex> lock(mutex_);
        return outstanding_ < max_outstanding_;
    }

    // Sends one position, once there is room. Any thread may call it.
    void forward(const std::vector<uint8_t> &planes, Callback callback) {
        clpool_input input = {planes.data(), CLPOOL_UINT8};
        clpool_request request = {};
        request.network = network_;
        request.rows = 1;
        request.inputs = &input;

        std::unique_lock<std::mutex> lock(mutex_);
        room_.wait(lock, [this] { return outstanding_ < max_outstanding_; });
        uint64_t id;
        if (clpool_send(&client_, &request, &id)) {
            error_ = clpool_error(&client_);
            lock.unlock();
            room_.notify_one();
            return callback(nullptr);
        }
        callbacks_[id] = std::move(callback);
        outstanding_++;
        sent_.notify_one();
    }

    // Waits until every callback has returned. It throws if any request has failed.
    void join() {
        std::unique_lock<std::mutex> lock(mutex_);
        idle_.wait(lock, [this] { return outstanding_ == 0; });
        if (!error_.empty()) throw std::runtime_error(error_);
    }

private:
    [[noreturn]] void refuse(std::string message) {
        clpool_close(&client_);
        throw std::runtime_error(message);
    }

    void receive() {
        std::unique_lock<std::mutex> lock(mutex_);
        for (;;) {
            sent_.wait(lock, [this] { return outstanding_ > 0 || closing_; });
            if (outstanding_ == 0) return;
            lock.unlock();
            clpool_reply reply;
            int status = clpool_receive(&client_, &reply);
            lock.lock();
            if (status) error_ = clpool_error(&client_);
            // Once the connection has ended, each further receive stands for one of the requests that were lost.
            auto entry = reply.id ? callbacks_.find(reply.id) : callbacks_.begin();
            Callback callback = std::move(entry->second);
            callbacks_.erase(entry);
            lock.unlock();
            callback(status ? nullptr : &reply);
            lock.lock();
            room_.notify_one();
            if (--outstanding_ == 0) idle_.notify_all();
        }
    }

    clpool_client client_;
    const clpool_network *network_;
    std::thread receiver_;
    std::mutex mutex_;
    std::condition_variable sent_, room_, idle_;
    std::unordered_map<uint64_t, Callback> callbacks_;
    size_t outstanding_ = 0, max_outstanding_;
    std::string error_;
    bool closing_ = false;
};

#endif
