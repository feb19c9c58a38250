#include "membership/view.h"

#include <algorithm>

namespace multiworld {

std::string_view nameOf(Arbiter arbiter) {
  return arbiter == Arbiter::kStore ? "store" : "majority";
}

void Card::write(Writer& out) const {
  out.put(id, process, host, ip, port, sharesMemory, note);
}

Card Card::read(Reader& in) {
  Card card;
  in.into(card.id, card.process, card.host, card.ip, card.port, card.sharesMemory, card.note);
  return card;
}

int View::rankOf(MemberId id) const {
  const auto found = std::ranges::find(members, id, &Card::id);
  return found == members.end() ? -1 : static_cast<int>(found - members.begin());
}

void View::write(Writer& out) const {
  out.put(charter.generation, charter.arbiter, charter.minSize, epoch, size());
  for (const Card& member : members) member.write(out);
}

View View::read(Reader& in) {
  View view;
  int size = 0;
  in.into(view.charter.generation, view.charter.arbiter, view.charter.minSize, view.epoch, size);
  if (size < 1 || size > kMaxMembers) throw ProtocolError("a view has a bad size");
  while (view.size() < size) view.members.push_back(Card::read(in));
  return view;
}

std::vector<int> readRanks(Reader& in, int size) {
  auto ranks = in.get<std::vector<int>>();
  if (std::ranges::any_of(ranks, [size](int rank) { return rank < 0 || rank >= size; })) {
    throw ProtocolError("a message names a rank outside the world");
  }
  return ranks;
}

}  // namespace multiworld
