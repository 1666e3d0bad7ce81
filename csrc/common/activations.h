// The activations and their first two derivatives, for float, double and GCC's vectors of either.
//
// Kinks, NaN and infinity go as in torch. A piecewise-linear activation has two slopes, so one bit
// holds its derivative. Each of the others is z times a gate, and its derivatives need z again.
#pragma once

#include "elementary.h"

namespace mabn {

struct Activation {
  // In the order of KINDS in mabn_fast/kernels/activations.py.
  enum Kind { None, Relu, Relu6, LeakyRelu, Silu, Hardswish, Gelu, GeluTanh, kCount };

  Kind kind;
  double slope;  // of LeakyRelu below zero

  MABN_INLINE bool is_gated() const { return kind >= Silu; }
};

// ---- piecewise linear

// The bit: whether the derivative is 1. Otherwise it is LeakyRelu's slope, or 0.
template <class V>
MABN_INLINE auto passes(Activation f, V z) {
  if (f.kind == Activation::Relu) return !(z <= V{});  // true for NaN
  if (f.kind == Activation::Relu6) return z > V{} && z < filled<V>(6);
  return z > V{};
}

// A gradient t where the bit is 0. Not 0 * t, which would keep a NaN.
template <class V>
MABN_INLINE V leaked(Activation f, V t) {
  return f.kind == Activation::LeakyRelu ? t * filled<V>(f.slope) : V{};
}

template <class V>
MABN_INLINE V rectified(Activation f, V z) {
  if (f.kind == Activation::Relu6) z = z > filled<V>(6) ? filled<V>(6) : z;
  return z <= V{} ? leaked(f, z) : z;
}

// ---- gated

// A function at one point. Once inlined, only the parts in use are computed.
template <class V>
struct Derivatives {
  V value, first, second;
};

template <class V>
MABN_INLINE Derivatives<V> times_gate(V z, Derivatives<V> gate) {
  return {z * gate.value, gate.value + z * gate.first, 2 * gate.first + z * gate.second};
}

// The gate sigmoid(u(z)).
template <class V>
MABN_INLINE Derivatives<V> sigmoid_of(Derivatives<V> u) {
  const auto is_low = u.value < V{};
  const V e = decay(is_low ? u.value : -u.value), larger = 1 / (1 + e), smaller = e * larger;
  const V value = is_low ? smaller : larger, slope = larger * smaller;
  return {value, slope * u.first, slope * (1 - 2 * value) * u.first * u.first + slope * u.second};
}

template <class V>
MABN_INLINE Derivatives<V> gated(Activation f, V z) {
  const V zero{}, one = filled<V>(1);
  if (f.kind == Activation::Silu) return times_gate(z, sigmoid_of<V>({z, one, zero}));
  if (f.kind == Activation::Hardswish) {
    const auto is_low = z <= filled<V>(-3), is_high = z >= filled<V>(3);
    const V third = filled<V>(1. / 3), gate = is_low ? zero : is_high ? one : (z + 3) * filled<V>(1. / 6);
    return {z * gate, is_low ? zero : is_high ? one : z * third + filled<V>(0.5), z * z < filled<V>(9) ? third : zero};
  }
  if (f.kind == Activation::Gelu) {
    const V bell = decay(z * z * filled<V>(-0.5)), tail = normal_tail(z < zero ? -z : z, bell);
    const V density = bell * filled<V>(0.3989422804014327);
    return times_gate<V>(z, {z < zero ? tail : 1 - tail, density, -z * density});
  }
  // (1 + tanh(u / 2)) / 2 = sigmoid(u)
  const V linear = filled<V>(1.5957691216057308), cubic = filled<V>(1.5957691216057308 * 0.044715), bend = cubic * z;
  return times_gate(z, sigmoid_of<V>({z * (linear + bend * z), linear + 3 * bend * z, 6 * bend}));
}

// t times a derivative at z. Like a mask, Hardswish's flat part stops even a NaN.
template <class V>
MABN_INLINE V chained(Activation f, V z, V t, V derivative) {
  if (f.kind == Activation::Hardswish) return z <= filled<V>(-3) ? V{} : t * derivative;
  return t * derivative;
}

// ---- of any kind. Where the kind is a constant, the other kinds' code drops out.

template <class V>
MABN_INLINE V activated(Activation f, V z) {
  return f.kind == Activation::None ? z : f.is_gated() ? gated(f, z).value : rectified(f, z);
}

// t * f'(z)
template <class V>
MABN_INLINE V times_derivative(Activation f, V z, V t) {
  if (f.kind == Activation::None) return t;
  if (f.is_gated()) return chained(f, z, t, gated(f, z).first);
  return passes(f, z) ? t : leaked(f, t);
}

}  // namespace mabn
