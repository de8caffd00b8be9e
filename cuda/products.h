// Matrix products through cuBLAS.
#pragma once

#include "cuda/cublas_abi.h"
#include "cuda/matrix.h"

namespace fl::cuda {

// A factor of a product.
struct Factor {
  Factor(const Matrix& matrix, bool transposed = false) : matrix(matrix), transposed(transposed) {}
  Matrix matrix;
  bool transposed;
};

inline Factor transposed(const Matrix& matrix) { return {matrix, true}; }

// `path` is that of a cuBLAS library. Needed once, before the first product.
void load_cublas(const std::string& path);

// Borrows a cuBLAS handle for as long as it lives.
class Products {
 public:
  Products(Context& context, bool tf32);
  Products(const Products&) = delete;
  ~Products();

  // c = a b, or c += a b. The factors share a dtype, and c has that or the widened one.
  void assign(const Matrix& c, const Factor& a, const Factor& b) { multiply(c, a, b, false); }
  void add(const Matrix& c, const Factor& a, const Factor& b) { multiply(c, a, b, true); }

  // c = a b, whatever the strides of c.
  void assign(const View& c, const Factor& a, const Factor& b);

 private:
  void multiply(const Matrix& c, const Factor& a, const Factor& b, bool add);

  Context& context_;
  bool tf32_;
  cublas::Handle handle_;
};

}  // namespace fl::cuda
