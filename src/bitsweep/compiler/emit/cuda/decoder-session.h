// A session that also checks a language model's tokens and positions, as no kernel can stop a run.
#pragma once
#include "session.h"

namespace {
// The entries, by their numbers, and the cache's limits.
struct Decoder { int prefill, decode; int64_t sequences, positions, vocabulary; };

class DecoderSession : public Session {
 public:
  using Session::Session;

  // Reads a row of `count` tokens for each sequence whose `first` position is not negative, and
  // gives each row's last logits. Only one row may have several tokens. A `cache` must be in the
  // GPU's memory; without one the session's own is used, whose lengths it knows.
  void extend(const Decoder& decoder, const std::vector<int64_t>& tokens, int64_t count, std::vector<int64_t> first,
              void* logits, void* cache = nullptr) {
    const std::vector<int> sequences = checked_sequences(decoder, tokens, count, first);
    first.resize(decoder.sequences, -1);
    lengths_.resize(decoder.sequences);
    for (int sequence : sequences) {
      if (cache || first[sequence] <= lengths_[sequence]) continue;
      throw std::invalid_argument("the position is " + std::to_string(first[sequence]) + ", and the cache holds " +
                                  std::to_string(lengths_[sequence]) + " tokens");
    }
    const int entry = count == 1 ? decoder.decode : decoder.prefill;
    const int64_t dimensions[] = {int64_t(tokens.size()), decoder.sequences};
    const void* parameters[] = {tokens.data(), first.data(), cache};
    resize(entry, dimensions);
    run(entry, parameters, &logits);
    for (int sequence : sequences) {
      if (!cache) lengths_[sequence] = first[sequence] + count;
    }
  }

 private:
  static void require(bool condition, const char* before, int64_t number, const char* after = "") {
    if (!condition) throw std::invalid_argument(before + std::to_string(number) + after);
  }

  // Those that take part.
  static std::vector<int> checked_sequences(const Decoder& decoder, const std::vector<int64_t>& tokens, int64_t count,
                                            const std::vector<int64_t>& first) {
    require(int64_t(first.size()) <= decoder.sequences, "the cache's count of sequences is ", decoder.sequences);
    std::vector<int> sequences;
    for (size_t sequence = 0; sequence < first.size(); ++sequence) {
      if (first[sequence] < 0) continue;
      const bool fits = count > 0 && first[sequence] <= decoder.positions - count;
      require(fits, "the model takes from 1 to ", decoder.positions, " tokens in all");
      sequences.push_back(sequence);
    }
    if (sequences.empty() || sequences.size() * count != tokens.size()) {
      throw std::invalid_argument("each row of tokens needs one position that is not negative, and no more");
    }
    require(count == 1 || sequences.size() == 1, "a prompt is read for one sequence, not ", sequences.size());
    for (int64_t token : tokens) require(token >= 0 && token < decoder.vocabulary, "a token must be below ", decoder.vocabulary);
    return sequences;
  }

  std::vector<int64_t> lengths_;
};
}  // namespace
