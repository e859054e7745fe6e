#include "scratch.h"

#include <memory>
#include <new>
#include <vector>

namespace nxgraph {
namespace {

#if defined(__SANITIZE_ADDRESS__)
constexpr bool kReuse = false;  // so that the sanitizer knows each block's true size
#else
constexpr bool kReuse = true;
#endif

constexpr std::align_val_t kCacheLine{64};

struct Free {
  void operator()(void* data) const { operator delete(data, kCacheLine); }
};

struct Block {
  std::unique_ptr<void, Free> data;
  Index bytes = 0;
};

thread_local std::vector<Block> blocks;
thread_local size_t in_use = 0;

}  // namespace

void* push_scratch(Index bytes) {
  if (in_use == blocks.size()) blocks.emplace_back();
  Block& block = blocks[in_use++];
  if (block.bytes < bytes || !kReuse) {
    block.data.reset(operator new(bytes, kCacheLine));
    block.bytes = bytes;
  }
  return block.data.get();
}

void pop_scratch() { --in_use; }

}  // namespace nxgraph
