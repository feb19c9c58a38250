#include "membership/view.h"

#include <algorithm>

namespace multiworld {

std::string_view nameOf(Arbiter arbiter) {
  return arbiter == Arbiter::kStore ? "store" : "majority";
}

void MemberInfo::write(Writer& out) const {
  out.put(id, process, host, ip, port, sharesMemory, metadata, label, hostName, pid);
}

MemberInfo MemberInfo::read(Reader& in) {
  MemberInfo info;
  in.into(info.id, info.process, info.host, info.ip, info.port, info.sharesMemory, info.metadata);
  info.label = readLabel(in);
  info.hostName = readLabel(in);
  in.into(info.pid);
  return info;
}

int View::rankOf(MemberId id) const {
  const auto found = std::ranges::find(members, id, &MemberInfo::id);
  return found == members.end() ? -1 : static_cast<int>(found - members.begin());
}

LabelOf View::labelOf() const {
  return [this](int rank) { return rank >= 0 && rank < size() ? members[rank].label : ""; };
}

std::string View::withLabels(const std::string& text) const {
  return multiworld::withLabels(text, labelOf());
}

void View::write(Writer& out) const {
  out.put(config.generation, config.arbiter, config.minSize, epoch, size());
  for (const MemberInfo& member : members) member.write(out);
  out.put(config.maxSize, config.keepRanks);
}

View View::read(Reader& in) {
  View view;
  int size = 0;
  in.into(view.config.generation, view.config.arbiter, view.config.minSize, view.epoch, size);
  if (size < 1 || size > kMaxMembers) throw ProtocolError("a view has a bad size");
  while (view.size() < size) view.members.push_back(MemberInfo::read(in));
  view.config.maxSize = readMaxSize(in, size);
  in.into(view.config.keepRanks);
  return view;
}

int readMaxSize(Reader& in, int size) {
  const int maxSize = in.get<int>();
  if (maxSize != 0 && (maxSize < size || maxSize > kMaxMembers)) {
    throw ProtocolError("a max_size is impossible");
  }
  return maxSize;
}

std::string readLabel(Reader& in) {
  auto label = in.get<std::string>();
  if (!isValidLabel(label)) throw ProtocolError("a label is too long or not printable");
  return label;
}

std::vector<int> readRanks(Reader& in, int size) {
  auto ranks = in.get<std::vector<int>>();
  if (std::ranges::any_of(ranks, [size](int rank) { return rank < 0 || rank >= size; })) {
    throw ProtocolError("a message names a rank outside the world");
  }
  return ranks;
}

}  // namespace multiworld
