// The C functions for memory, streams and graphs.
#include "opkiln/device.hpp"

#include "capi/boundary.hpp"
#include "capi/convert.hpp"

using namespace opkiln;
using namespace opkiln::capi;

struct opkiln_buffer {
  Buffer buffer;
};

struct opkiln_stream {
  Stream stream;
};

struct opkiln_graph {
  Graph graph;
};

opkiln_status opkiln_find_device(const char* name, opkiln_device* device) {
  return guarded([&] {
    *non_null(device, "device") = from_device(name != nullptr ? parse_device(name) : best_device());
  });
}

opkiln_status opkiln_buffer_create(opkiln_device device, size_t size, opkiln_buffer** buffer,
                                   void** data) {
  return guarded([&] {
    opkiln_buffer*& result = cleared(buffer, "buffer");
    void*& address = cleared(data, "data");
    result = new opkiln_buffer{Buffer(to_device(device), size)};
    address = result->buffer.data();
  });
}

void opkiln_buffer_destroy(opkiln_buffer* buffer) { delete buffer; }

opkiln_status opkiln_copy(opkiln_device device, void* to, const void* from, size_t size,
                          void* stream) {
  return guarded([&] {
    const Device where = to_device(device);
    if (size != 0) copy_bytes(where, non_null(to, "to"), non_null(from, "from"), size, stream);
  });
}

opkiln_status opkiln_fill(opkiln_device device, void* to, uint8_t byte, size_t size, void* stream) {
  return guarded([&] {
    const Device where = to_device(device);
    if (size != 0) fill_bytes(where, non_null(to, "to"), std::byte{byte}, size, stream);
  });
}

opkiln_status opkiln_synchronize(opkiln_device device, void* stream) {
  return guarded([&] { synchronize(to_device(device), stream); });
}

opkiln_status opkiln_stream_create(opkiln_device device, opkiln_stream** stream, void** handle) {
  return guarded([&] {
    opkiln_stream*& result = cleared(stream, "stream");
    void*& native = cleared(handle, "handle");
    result = new opkiln_stream{Stream(to_device(device))};
    native = result->stream.handle();
  });
}

void opkiln_stream_destroy(opkiln_stream* stream) { delete stream; }

opkiln_status opkiln_graph_create(const opkiln_stream* stream, opkiln_status (*work)(void* context),
                                  void* context, opkiln_graph** graph) {
  return guarded([&] {
    opkiln_graph*& result = cleared(graph, "graph");
    const auto checked_work = [work = non_null(work, "work"), context] {
      const opkiln_status status = work(context);
      if (status == OPKILN_OK) return;
      const bool known = status > OPKILN_OK && status <= OPKILN_ERROR_INTERNAL;
      fail(known ? static_cast<ErrorCode>(status) : ErrorCode::internal,
           "the graph's work returned status {}; this thread's last error: {}", status,
           opkiln_last_error());
    };
    result = new opkiln_graph{Graph(non_null(stream, "stream")->stream, checked_work)};
  });
}

opkiln_status opkiln_graph_launch(const opkiln_graph* graph) {
  return guarded([&] { non_null(graph, "graph")->graph.launch(); });
}

void opkiln_graph_destroy(opkiln_graph* graph) { delete graph; }
