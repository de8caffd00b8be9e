// The parts of the DLPack 1.x binary interface that array intake reads.
#pragma once

#include <cstdint>

namespace fl::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };
enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };
enum Flag : uint64_t { kReadOnly = 1, kIsCopied = 2 };

struct Version {
  uint32_t major, minor;
};

struct Tensor {
  void* data;
  DeviceType device_type;
  int32_t device_id;
  int32_t rank;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // In elements. Null means row-major.
  uint64_t byte_offset;
};

// In a capsule named "dltensor_versioned". One named "dltensor" starts with a bare Tensor.
struct VersionedTensor {
  Version version;
  void* context;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// In the capsule "dlpack_exchange_api", at a type's `__dlpack_c_exchange_api__`.
struct ExchangeApi {
  Version version;
  ExchangeApi* older;
  void* unused[3];
  int (*borrow)(void* object, Tensor* out);  // May be null. Returns 0, or sets a Python error.
};

}  // namespace fl::dlpack
