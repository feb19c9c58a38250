#include "membership/message.h"

#include <algorithm>

#include "base/text.h"

namespace multiworld {

std::string Letter::encode() const {
  Writer out;
  from.write(out.put(kind, rank, generation, epoch, refusal.why, refusal.isFinal));
  out.put(ballot.round, ballot.proposer, accepted.round, accepted.proposer);
  out.put(checkIn.call, checkIn.calling, checkIn.chosen, checkIn.broken, checkIn.patience.count(),
          checkIn.accused, static_cast<uint32_t>(checkIn.applicants.size()));
  for (const Card& applicant : checkIn.applicants) applicant.write(out);
  out.put(view != nullptr);
  if (view) view->write(out);
  return out.take();
}

Letter Letter::decode(std::string_view bytes) {
  Reader in(bytes);
  Letter letter;
  in.into(letter.kind, letter.rank, letter.generation, letter.epoch, letter.refusal.why,
          letter.refusal.isFinal);
  letter.refusal.why = printable(letter.refusal.why);
  letter.from = Card::read(in);
  in.into(letter.ballot.round, letter.ballot.proposer, letter.accepted.round,
          letter.accepted.proposer);

  CheckIn& checkIn = letter.checkIn;
  in.into(checkIn.call, checkIn.calling, checkIn.chosen, checkIn.broken);
  checkIn.patience = std::max(Duration(in.get<Duration::rep>()), Duration::zero());
  checkIn.accused = readRanks(in, kMaxMembers);
  for (auto count = in.get<uint32_t>(); count > 0; --count) {
    checkIn.applicants.push_back(Card::read(in));
  }
  if (in.get<bool>()) letter.view = std::make_shared<const View>(View::read(in));
  if (!letter.view && (letter.kind == Kind::kDecided || letter.kind == Kind::kAccept)) {
    throw ProtocolError("a letter lacks its view");
  }
  return letter;
}

}  // namespace multiworld
