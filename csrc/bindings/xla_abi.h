// The parts of XLA's foreign function interface, version 0.3, that the handler uses. They are
// declared here so that a build needs no JAX, and so that no newer header shuts out an older JAX.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fl::xla {

inline constexpr int kMajor = 0, kMinor = 3;

enum class Type : int { kPred = 1, kS32 = 4, kS64 = 5, kF32 = 11, kF64 = 12 };
inline constexpr int kInvalidArgument = 3, kMetadataExtension = 1;

struct Extension {
  size_t size;
  int type;
  Extension* next;
};

struct Header {
  size_t size;
  Extension* extension;
};

struct Version {
  Header header;
  int major, minor;
};

// XLA calls a handler with this extension once, to learn what it was built for.
struct MetadataExtension {
  Extension extension;
  struct {
    size_t size;
    Version version;
  }* metadata;
};

struct ErrorDescription {
  Header header;
  const char* message;
  int code;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  void* (*create_error)(ErrorDescription*);
};

// Dense and row-major.
struct Buffer {
  Header header;
  Type type;
  void* data;
  int64_t rank;
  const int64_t* shape;
};

struct Buffers {
  Header header;
  int64_t count;
  const int* kinds;
  const Buffer* const* items;
};

struct Scalar {
  Type type;
  const void* value;
};

// Sorted by name.
struct Attributes {
  Header header;
  int64_t count;
  const int* kinds;
  const void* names;
  const Scalar* const* items;
};

struct CallFrame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};

}  // namespace fl::xla
