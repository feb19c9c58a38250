file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(multiworld_bench ${sources})
target_link_libraries(multiworld_bench PRIVATE multiworld_core)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
target_link_libraries(multiworld_bench PRIVATE MPI::MPI_CXX)
