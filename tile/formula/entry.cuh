// The loop over a formula's tasks. It is included after each formula, in the same namespace.

template <class Team>
constexpr bool takes_two_indices =
    requires(const Arguments& p, tile::i64 i, Team team) { formula<float>(p, i, i, team); };

template <class Real, class Team>
TILE_PORTABLE void run_task(const Arguments& p, tile::i64 task, tile::i64 columns, Team team) {
  if constexpr (takes_two_indices<Team>) {
    formula<Real>(p, task / columns, task % columns, team);
  } else {
    formula<Real>(p, task, team);
  }
}

#ifdef __CUDACC__
template <int threads>
TILE_DEVICE void run_tasks(const Arguments& p, const tile::TaskGrid& grid) {
  tile::wait_for_predecessor();
  tile::release_successor();
  const int block_teams = blockDim.x / threads;
  const tile::i64 index = tile::i64{blockIdx.x} * block_teams + threadIdx.x / threads;
  extern __shared__ float shared_states_[];
  float* const state = grid.states != nullptr
                           ? grid.states + index * grid.state_size
                           : shared_states_ + threadIdx.x / threads * grid.state_size;
  const tile::Team<float, threads> team{static_cast<int>(threadIdx.x % threads), state};
  for (tile::i64 task = index; task < grid.count; task += tile::i64{gridDim.x} * block_teams) {
    run_task<float>(p, task, grid.columns, team);
  }
}
#else
template <class Real>
void run_tasks(const void* arguments, tile::i64 begin, tile::i64 end, tile::i64 columns,
               void* state) {
  const tile::Team<Real, 1> team{0, static_cast<Real*>(state)};
  for (tile::i64 task = begin; task < end; ++task) {
    run_task<Real>(*static_cast<const Arguments*>(arguments), task, columns, team);
  }
}
#endif
