// NCCL. Without values a collective is only written to the trace.
//
// With values, messages are files. A send returns at once and a receive waits for its file, so ranks
// that disagree on the order or the size of their collectives stop with a message. Like NCCL, it does
// not notice that a peer has died.
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "dry.h"

namespace {

struct UniqueId {
  char text[128];
};

struct Communicator {
  int ranks, rank;
  UniqueId id;
  std::map<int, long> sent, received;  // Messages so far, by peer.
  unsigned reductions = 0;
};

// As nccl.h numbers them.
enum Type { INT8, UINT8, INT32, UINT32, INT64, UINT64, HALF, FLOAT, DOUBLE, BFLOAT16 };
enum Operation { CONCATENATE = -1, SUM, PRODUCT, MAX, MIN, AVERAGE, SCALED_SUM };
const int ITEM_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
const int PATIENCE_MS = 240000;
const int ITEMS_IN_ONE_ORDER = 16;  // A ring, too, starts each chunk of a tensor at another rank.

thread_local int group_depth = 0;
thread_local std::vector<std::function<void()>> deferred;
float sum_scale = 1;

[[noreturn]] void give_up(const Communicator *comm, const std::string &why) {
  fprintf(stderr, "dry GPU: rank %d of %d: %s\n", comm->rank, comm->ranks, why.c_str());
  _Exit(3);
}

std::string message_file(const Communicator *comm, int from, int to, long number) {
  using std::to_string;
  return comm->id.text + ("-" + to_string(from)) + "-" + to_string(to) + "-" + to_string(number);
}

void post(Communicator *comm, int peer, const void *data, size_t bytes) {
  std::string path = message_file(comm, comm->rank, peer, comm->sent[peer]++), part = path + ".part";
  std::ofstream(part, std::ios::binary).write((const char *)data, bytes);
  rename(part.c_str(), path.c_str());
}

void fetch(Communicator *comm, int peer, void *data, size_t bytes) {
  std::string path = message_file(comm, peer, comm->rank, comm->received[peer]++);
  std::string sender = "rank " + std::to_string(peer);
  for (int waited_ms = 0; access(path.c_str(), F_OK); waited_ms++) {
    if (waited_ms > PATIENCE_MS) give_up(comm, sender + " never joined this collective");
    usleep(1000);
  }
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if ((size_t)file.tellg() != bytes) give_up(comm, sender + " sent another size");
  file.seekg(0).read((char *)data, bytes);
  unlink(path.c_str());
}

// Within a group, all sends are posted before any receive waits.
void at_end_of_group(std::function<void()> work) {
  if (group_depth) deferred.push_back(work);
  else work();
}

struct Bfloat16 {
  uint16_t bits;

  Bfloat16(float value = 0) {
    uint32_t wide;
    memcpy(&wide, &value, 4);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // To the nearest, and ties to even.
  }

  operator float() const {
    uint32_t wide = bits << 16;
    float value;
    memcpy(&value, &wide, 4);
    return value;
  }
};

template <class T> T combine(T a, T b, int operation) {
  switch (operation) {
    case MAX: return std::max(a, b);
    case MIN: return std::min(a, b);
    case PRODUCT: return T(a * b);
    default: return T(a + b);
  }
}

// All ranks draw the same numbers, so that they agree on a result. The id is new in each run.
std::mt19937 next_generator(Communicator *comm) {
  std::vector<unsigned> words(comm->id.text, comm->id.text + strlen(comm->id.text));
  words.push_back(comm->reductions++);
  std::seed_seq seed(words.begin(), words.end());
  return std::mt19937(seed);
}

template <class T> void reduce_as(Communicator *comm, T *to, size_t count, int operation) {
  std::vector<std::vector<T>> parts(comm->ranks, std::vector<T>(count));
  for (int peer = 0; peer < comm->ranks; peer++)
    fetch(comm, peer, parts[peer].data(), count * sizeof(T));
  bool shuffles = getenv("DRY_GPU_SHUFFLE_SUMS");
  std::mt19937 generator = next_generator(comm);
  for (size_t i = 0; i < count; i++) {
    if (shuffles && i % ITEMS_IN_ONE_ORDER == 0) std::shuffle(parts.begin(), parts.end(), generator);
    to[i] = parts[0][i];
    for (int next = 1; next < comm->ranks; next++) to[i] = combine(to[i], parts[next][i], operation);
  }
  for (size_t i = 0; i < count && operation == AVERAGE; i++) to[i] = T(to[i] / comm->ranks);
  for (size_t i = 0; i < count && operation == SCALED_SUM; i++) to[i] = T(to[i] * sum_scale);
}

void reduce(Communicator *comm, void *to, size_t count, int type, int operation) {
  switch (type) {
    case INT8: return reduce_as(comm, (int8_t *)to, count, operation);
    case UINT8: return reduce_as(comm, (uint8_t *)to, count, operation);
    case INT32: return reduce_as(comm, (int32_t *)to, count, operation);
    case INT64: return reduce_as(comm, (int64_t *)to, count, operation);
    case FLOAT: return reduce_as(comm, (float *)to, count, operation);
    case DOUBLE: return reduce_as(comm, (double *)to, count, operation);
    case BFLOAT16: return reduce_as(comm, (Bfloat16 *)to, count, operation);
    default: give_up(comm, "no reduction for this type");
  }
}

void note_call(const char *name, size_t bytes, const Communicator *comm, void *stream) {
  note("nccl %s %zu %d %zu", name, bytes, comm->ranks, (size_t)stream);
}

void note_buffer(const char *access, const void *start, size_t bytes, const char *name, void *stream) {
  note("%s %zu %zu %zu nccl:%s", access, (size_t)stream, (size_t)start, bytes, name);
}

// Each peer is sent `count` items: the same ones, or if it `scatters`, a run of its own.
int collective(const char *name, const char *from, bool scatters, char *to, size_t count, int type,
               int operation, Communicator *comm, void *stream) {
  size_t bytes = count * ITEM_BYTES[type];
  note_call(name, bytes, comm, stream);
  note_buffer("read", from, scatters ? bytes * comm->ranks : bytes, name, stream);
  note_buffer("write", to, operation == CONCATENATE ? bytes * comm->ranks : bytes, name, stream);
  if (!with_values()) return 0;
  for (int peer = 0; peer < comm->ranks; peer++)
    post(comm, peer, scatters ? from + peer * bytes : from, bytes);
  at_end_of_group([=] {
    if (operation != CONCATENATE) return reduce(comm, to, count, type, operation);
    for (int peer = 0; peer < comm->ranks; peer++) fetch(comm, peer, to + peer * bytes, bytes);
  });
  return 0;
}

}  // namespace

// ---- Communicators ----

API(ncclGetUniqueId, UniqueId *id) {
  snprintf(id->text, sizeof id->text, "%s/%d-%zu", getenv("DRY_GPU_MAIL"), getpid(), next_handle());
  return 0;
}

API(ncclCommInitRank, Communicator **out, int ranks, UniqueId id, int rank) {
  *out = new Communicator{ranks, rank, id, {}, {}};
  return 0;
}

API(ncclCommInitRankConfig, Communicator **out, int ranks, UniqueId id, int rank) {
  return dry_ncclCommInitRank(out, ranks, id, rank);
}

API(ncclCommInitRankScalable, Communicator **out, int ranks, int rank, int, UniqueId *ids) {
  return dry_ncclCommInitRank(out, ranks, *ids, rank);
}

API(ncclCommCount, Communicator *comm, int *ranks) {
  *ranks = comm->ranks;
  return 0;
}

API(ncclCommUserRank, Communicator *comm, int *rank) {
  *rank = comm->rank;
  return 0;
}

API(ncclCommGetAsyncError, Communicator *, int *error) {
  *error = 0;
  return 0;
}

API(ncclRedOpCreatePreMulSum, int *operation, float *scale) {
  *operation = SCALED_SUM;
  sum_scale = *scale;
  return 0;
}

IDLE(ncclCommAbort) IDLE(ncclCommDestroy) IDLE(ncclCommFinalize) IDLE(ncclRedOpDestroy)
IDLE(ncclCommRegister) IDLE(ncclCommDeregister)

API(ncclGroupStart) {
  group_depth++;
  return 0;
}

API(ncclGroupEnd) {
  if (--group_depth == 0)
    for (auto &work : std::exchange(deferred, {})) work();
  return 0;
}

// ---- Collectives ----

API(ncclAllReduce, char *from, char *to, size_t count, int type, int operation, Communicator *comm,
    void *stream) {
  return collective("all_reduce", from, false, to, count, type, operation, comm, stream);
}

API(ncclReduceScatter, char *from, char *to, size_t count, int type, int operation,
    Communicator *comm, void *stream) {
  return collective("reduce_scatter", from, true, to, count, type, operation, comm, stream);
}

API(ncclAllGather, char *from, char *to, size_t count, int type, Communicator *comm, void *stream) {
  return collective("all_gather", from, false, to, count, type, CONCATENATE, comm, stream);
}

API(ncclAlltoAll, char *from, char *to, size_t count, int type, Communicator *comm, void *stream) {
  return collective("all_to_all", from, true, to, count, type, CONCATENATE, comm, stream);
}

API(ncclSend, void *from, size_t count, int type, int peer, Communicator *comm, void *stream) {
  size_t bytes = count * ITEM_BYTES[type];
  note_call("send", bytes, comm, stream);
  note_buffer("read", from, bytes, "send", stream);
  if (with_values()) post(comm, peer, from, bytes);
  return 0;
}

API(ncclRecv, void *to, size_t count, int type, int peer, Communicator *comm, void *stream) {
  size_t bytes = count * ITEM_BYTES[type];
  note_call("recv", bytes, comm, stream);
  note_buffer("write", to, bytes, "recv", stream);
  if (with_values()) at_end_of_group([=] { fetch(comm, peer, to, bytes); });
  return 0;
}

API(ncclBroadcast, void *from, void *to, size_t count, int type, int root, Communicator *comm,
    void *stream) {
  for (int peer = 0; peer < comm->ranks && comm->rank == root; peer++)
    dry_ncclSend(from, count, type, peer, comm, stream);
  return dry_ncclRecv(to, count, type, root, comm, stream);
}

API(ncclBcast, void *data, size_t count, int type, int root, Communicator *comm, void *stream) {
  return dry_ncclBroadcast(data, data, count, type, root, comm, stream);
}
