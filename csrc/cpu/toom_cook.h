// The matrices of Winograd's F(M x M, 3 x 3), from Toom-Cook interpolation (Lavin and Gray, 2016):
//
//   y tile = outputs' ((filters w filters') * (inputs x inputs')) outputs
//
// where ' transposes and * is elementwise. That is (M + 2)^2 products where the definition has 9 M^2.
#pragma once

#include <array>

#include "panels.h"

namespace mabn::cpu {

template <int Rows, int Columns>
struct Matrix {
  static constexpr int rows = Rows, columns = Columns;
  double at[Rows][Columns];

  constexpr auto transposed() const {
    Matrix<Columns, Rows> result{};
    for (int i = 0; i < Rows; ++i)
      for (int j = 0; j < Columns; ++j) result.at[j][i] = at[i][j];
    return result;
  }
};

template <int M>
struct ToomCook {
  static constexpr int side = M + 2;
  Matrix<side, side> inputs{};
  Matrix<side, 3> filters{};
  Matrix<side, M> outputs{};

  // The last row belongs to the point at infinity.
  constexpr explicit ToomCook(std::array<double, side - 1> points) {
    for (int j = 0; j < side; ++j) {
      double* polynomial = inputs.at[j];  // has every other point as a root
      double value = polynomial[0] = 1;
      for (int root = 0; root < side - 1; ++root) {
        if (root == j) continue;
        for (int i = side - 1; i >= 0; --i) polynomial[i] = (i ? polynomial[i - 1] : 0) - points[root] * polynomial[i];
        if (j < side - 1) value *= points[j] - points[root];
      }
      double power = 1;
      for (int i = 0; i < M && j < side - 1; ++i, power *= points[j]) {
        outputs.at[j][i] = power;
        if (i < 3) filters.at[j][i] = power / value;
      }
    }
    filters.at[side - 1][2] = outputs.at[side - 1][M - 1] = 1;
  }
};

// Points that are exact in binary and round less than the textbook's 0, 1, -1, 2, -2.
template <int M>
constexpr ToomCook<M> kToomCook = [] {
  if constexpr (M == 3) return ToomCook<3>({0, 1, -1, 0.5});
  else return ToomCook<4>({0, 0.625, -0.625, 1.5, -1.5});
}();

// Row I of L times a column of vectors. Zeros cost nothing.
template <auto L, int I, class V, int N>
MABN_INLINE V row_times(const V (&column)[N]) {
  using A = std::decay_t<decltype(column[0][0])>;
  V sum = -V{};  // the true identity of addition, so the compiler drops it
  unrolled<N>([&](auto j) MABN_ALWAYS {
    if constexpr (L.at[I][j] != 0) sum += A(L.at[I][j]) * column[j];
  });
  return sum;
}

// write(i, j, entry) for each entry of L X L', where X is read(i, j).
template <auto L, class Read, class Write>
MABN_INLINE void sandwich(const Read& read, const Write& write) {
  using V = decltype(read(0, 0));
  V half[L.rows][L.columns];
  unrolled<L.columns>([&](auto j) MABN_ALWAYS {
    V column[L.columns];
    unrolled<L.columns>([&](auto i) MABN_ALWAYS { column[i] = read(i, j); });
    unrolled<L.rows>([&](auto i) MABN_ALWAYS { half[i][j] = row_times<L, i>(column); });
  });
  unrolled<L.rows>([&](auto i) MABN_ALWAYS {
    unrolled<L.rows>([&](auto j) MABN_ALWAYS { write(i, j, row_times<L, j>(half[i])); });
  });
}

}  // namespace mabn::cpu
