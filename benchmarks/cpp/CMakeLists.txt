add_library(multiworld_bench_common OBJECT bench.cc)
target_link_libraries(multiworld_bench_common PUBLIC multiworld_core)

add_executable(multiworld_bench_nccl nccl.cc)
target_link_libraries(multiworld_bench_nccl PRIVATE multiworld_bench_common)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_FOUND)
  add_executable(multiworld_bench main.cc kernels.cc lifecycle.cc operations.cc)
  target_link_libraries(multiworld_bench PRIVATE multiworld_bench_common MPI::MPI_CXX)
endif()
