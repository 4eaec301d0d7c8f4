// A threaded Monte Carlo tree search with virtual loss, for five in a row on the board of a Go network.
//
//     clpool serve builtin:go9-2x16 --listen unix:clpool.sock &
//     c++ -O2 -pthread search.cpp -o search && ./search unix:clpool.sock 4 2000 40 0 41 9 42 18 43 28
//
// The arguments are the address, the threads, the visits, and the points played so far. The network is untrained, so
// only the search knows that 39 or 44 wins here.
#include <atomic>
#include <chrono>
#include <cmath>
#include <iostream>

#include "evaluator.hpp"

const size_t MAX_OUTSTANDING = 64;
const float EXPLORATION = 1.5f;

struct Board {
    int size;
    std::vector<int> stones;  // 1 for the player to move, -1 for the opponent
    bool lost = false;        // the opponent has just made five

    explicit Board(int size) : size(size), stones(size_t(size * size)) {}

    int run(int point, int down, int across) const {
        int length = 0, row = point / size + down, column = point % size + across;
        for (; row >= 0 && row < size && column >= 0 && column < size; row += down, column += across, length++)
            if (stones[size_t(row * size + column)] != 1) break;
        return length;
    }

    void play(int point) {
        if (stones.at(size_t(point)) || lost) throw std::runtime_error("cannot play " + std::to_string(point));
        stones[size_t(point)] = 1;
        const int directions[][2] = {{0, 1}, {1, 0}, {1, 1}, {1, -1}};
        for (auto &step : directions) lost |= run(point, step[0], step[1]) + run(point, -step[0], -step[1]) >= 4;
        for (int &stone : stones) stone = -stone;
    }

    bool finished() const { return lost || std::count(stones.begin(), stones.end(), 0) == 0; }

    // The first plane has the mover's stones, and the second the opponent's.
    std::vector<uint8_t> encode(size_t elements) const {
        std::vector<uint8_t> planes(elements);
        for (size_t point = 0; point < stones.size(); point++)
            if (stones[point]) planes[point + (stones[point] < 0 ? stones.size() : 0)] = 1;
        return planes;
    }
};

struct Node {
    int move = -1;
    float prior = 0;
    int visits = 0;
    int virtual_losses = 0;  // playouts on their way through it. Each counts as lost, which sends the next elsewhere
    float total = 0;         // of the values, for the player who made the move
    bool evaluating = false;
    std::vector<Node> children;

    float score(int parent_visits) const {
        float tried = float(visits + virtual_losses);
        float value = tried > 0 ? (total - float(virtual_losses)) / tried : 0;
        return value + EXPLORATION * prior * std::sqrt(float(parent_visits)) / (1 + tried);
    }
};

class Search {
public:
    Search(Evaluator &evaluator, const Board &board) : evaluator_(evaluator), board_(board) {}

    const Node &run(int threads, int visits) {
        playouts_left_ = visits;
        std::vector<std::thread> running;
        for (int i = 0; i < threads; i++)
            running.emplace_back([this] {
                while (playouts_left_-- > 0) playout();
            });
        for (std::thread &thread : running) thread.join();
        evaluator_.join();
        return root_;
    }

private:
    using Path = std::vector<Node *>;

    Path select() {
        Path path = {&root_};
        while (!path.back()->children.empty()) {
            Node &parent = *path.back();
            int visits = parent.visits + parent.virtual_losses;
            auto worse = [visits](const Node &a, const Node &b) { return a.score(visits) < b.score(visits); };
            path.push_back(&*std::max_element(parent.children.begin(), parent.children.end(), worse));
        }
        return path;
    }

    void playout() {
        std::unique_lock<std::mutex> lock(mutex_);
        Path path = select();
        // After a collision, or while the evaluator is full, a better leaf can be chosen once an answer has come.
        while (path.back()->evaluating || (root_.virtual_losses > 0 && !evaluator_.can_issue())) {
            changed_.wait(lock);
            path = select();
        }
        Board board = board_;
        for (Node *node : path) {
            node->virtual_losses++;
            if (node != &root_) board.play(node->move);
        }
        if (board.finished()) return back_up(path, board.lost ? -1.0f : 0.0f);
        path.back()->evaluating = true;
        lock.unlock();

        evaluator_.forward(board.encode(evaluator_.network().inputs[0].elements), [=](const clpool_reply *reply) {
            std::lock_guard<std::mutex> guard(mutex_);
            if (reply) expand(*path.back(), board, static_cast<const float *>(clpool_output(reply, 0)));
            if (!reply) playouts_left_ = 0;
            path.back()->evaluating = false;
            back_up(path, reply ? *static_cast<const float *>(clpool_output(reply, 1)) : 0.0f);
            changed_.notify_all();
        });
    }

    static void expand(Node &leaf, const Board &board, const float *logits) {
        float sum = 0;
        for (size_t point = 0; point < board.stones.size(); point++) {
            if (board.stones[point]) continue;
            leaf.children.emplace_back();
            leaf.children.back().move = int(point);
            sum += leaf.children.back().prior = std::exp(logits[point]);
        }
        for (Node &child : leaf.children) child.prior /= sum;
    }

    // `value` is for the player to move at the leaf.
    static void back_up(const Path &path, float value) {
        for (auto node = path.rbegin(); node != path.rend(); ++node) {
            value = -value;
            (*node)->total += value;
            (*node)->visits++;
            (*node)->virtual_losses--;
        }
    }

    Evaluator &evaluator_;
    const Board board_;
    Node root_;
    std::mutex mutex_;  // guards the tree
    std::condition_variable changed_;
    std::atomic<int> playouts_left_;
};

int main(int argc, char **argv) try {
    if (argc < 4) throw std::runtime_error("usage: search ADDRESS THREADS VISITS [POINT...]");
    Evaluator evaluator(argv[1], MAX_OUTSTANDING);
    const clpool_network &network = evaluator.network();
    const clpool_tensor &planes = network.inputs[0];
    if (planes.rank != 3 || planes.shape[0] < 2 || planes.shape[1] != planes.shape[2] || network.output_count != 2 ||
        network.outputs[0].elements < planes.shape[1] * planes.shape[2])
        throw std::runtime_error("expected a network of square planes, with a policy and a value");
    Board board(int(planes.shape[1]));
    for (int i = 4; i < argc; i++) board.play(std::stoi(argv[i]));

    Search search(evaluator, board);
    auto start = std::chrono::steady_clock::now();
    const Node &root = search.run(std::stoi(argv[2]), std::stoi(argv[3]));
    std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    if (root.children.empty()) throw std::runtime_error("there is no move to make");
    auto less_visited = [](const Node &a, const Node &b) { return a.visits < b.visits; };
    const Node &best = *std::max_element(root.children.begin(), root.children.end(), less_visited);
    std::cout << "move " << best.move << " value " << best.total / float(best.visits) << " visits " << root.visits
              << " per second " << int(root.visits / took.count()) << "\n";
} catch (const std::exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
}
