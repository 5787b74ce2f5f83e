// [B, M, K] with any strides, times a contiguous [B, K, N]. The last tile of each side overlaps the
// one before it, so M must be at least 4, and N at least 64.
__attribute__((optimize("O3", "fp-contract=fast"))) AOTITorchError
aoti_torch_cpu_small_bmm(AtenTensorHandle left, AtenTensorHandle right, AtenTensorHandle* result) {
#if defined(__AVX512F__)
  constexpr int LANES = 16, WIDE = 4;
#elif defined(__AVX__)
  constexpr int LANES = 8, WIDE = 2;
#else
  constexpr int LANES = 4, WIDE = 4;
#endif
  constexpr int TALL = 4;
  typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
  int64_t *sizes, *steps, N;
  float *a, *b, *c;
  aoti_torch_get_sizes(left, &sizes);
  aoti_torch_get_strides(left, &steps);
  aoti_torch_get_size(right, 2, &N);
  const int64_t M = sizes[1], K = sizes[2], down = steps[1], across = steps[2];
  const int64_t shape[] = {sizes[0], M, N}, strides[] = {M * N, N, 1};
  if (auto error = aoti_torch_empty_strided(
          3, shape, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, result))
    return error;
  aoti_torch_get_data_ptr(left, (void**)&a);
  aoti_torch_get_data_ptr(right, (void**)&b);
  aoti_torch_get_data_ptr(*result, (void**)&c);
  for (int64_t n = 0; n < sizes[0]; n++, a += steps[0], b += K * N, c += M * N)
    for (int64_t column = 0; column < N; column += WIDE * LANES)
      for (int64_t row = 0; row < M; row += TALL) {
        const int64_t i = row + TALL > M ? M - TALL : row;
        const int64_t j = column + WIDE * LANES > N ? N - WIDE * LANES : column;
        Vector sums[TALL][WIDE] = {};
        for (int64_t k = 0; k < K; k++)
#pragma GCC unroll 4
          for (int x = 0; x < WIDE; x++) {
            Vector factor = ((Vector*)(b + k * N + j))[x];
#ifdef __AVX__
            asm("" : "+v"(factor));  // or GCC loads it again for each row
#endif
#pragma GCC unroll 4
            for (int y = 0; y < TALL; y++) sums[y][x] += a[(i + y) * down + k * across] * factor;
          }
#pragma GCC unroll 4
        for (int y = 0; y < TALL; y++)
#pragma GCC unroll 4
          for (int x = 0; x < WIDE; x++) ((Vector*)(c + (i + y) * N + j))[x] = sums[y][x];
      }
  return AOTI_TORCH_SUCCESS;
}
