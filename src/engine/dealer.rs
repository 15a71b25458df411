//! Decides which of several engines serves each conversation. It has no thread and no clock, so a
//! run and a simulation deal alike.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use super::request::ConversationId;

/// An engine is dealt no group while this many of its own wait for their first token. They fill
/// the steps that pass before the next deal, and the rest stay free for whoever is ready first.
const WAITING_GROUPS: usize = 4;
/// A move computes the whole context again, which is worth about this many steps of reading it.
const TOKENS_BEFORE_A_MOVE: usize = 1024;

/// The most conversations in play.
#[derive(Clone, Copy)]
pub struct Caps {
    pub in_all: usize,
    pub on_each: usize,
}

/// From now on `conversation` belongs to the engine `to`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deal {
    pub conversation: ConversationId,
    pub to: usize,
    /// The engine that must give it up, if it is in play.
    pub from: Option<usize>,
}

struct Seat {
    group: usize,
    /// Tokens drawn on this engine.
    drawn: usize,
}

/// Conversations that share a prompt, and so an engine.
type Members = VecDeque<ConversationId>;

#[derive(Default)]
struct Hand {
    seats: BTreeMap<ConversationId, Seat>,
    /// The rest of its last group, which the caps have kept waiting.
    promised: Members,
}

pub struct Dealer {
    caps: Caps,
    group_of: Vec<usize>,
    queue: VecDeque<Members>,
    /// By engine, without those that have failed.
    hands: BTreeMap<usize, Hand>,
}

impl Hand {
    fn waiting_groups(&self) -> usize {
        let mut groups: Vec<usize> =
            self.seats.values().filter(|seat| seat.drawn == 0).map(|seat| seat.group).collect();
        groups.dedup();
        groups.len()
    }
}

impl Dealer {
    /// Puts groups in the order to deal them in. While the last ones finish, engines idle, so
    /// those should be short. One engine's share of that is too small to reorder anything for.
    pub fn arrange<G>(groups: &mut [G], engines: usize, expected_requests: impl Fn(&G) -> usize) {
        if engines > 1 {
            groups.sort_by_key(|group| Reverse(expected_requests(group)));
        }
    }

    /// Conversations are numbered from zero, group after group.
    pub fn new(group_sizes: impl Iterator<Item = usize>, engines: usize, caps: Caps) -> Self {
        let (mut group_of, mut queue) = (Vec::new(), VecDeque::new());
        for (group, size) in group_sizes.filter(|&size| size > 0).enumerate() {
            queue.push_back((group_of.len()..group_of.len() + size).collect());
            group_of.resize(group_of.len() + size, group);
        }
        Self { caps, group_of, queue, hands: (0..engines).map(|engine| (engine, Hand::default())).collect() }
    }

    /// The engines that have not failed.
    pub fn engines(&self) -> usize {
        self.hands.len()
    }

    pub fn engine_of(&self, conversation: ConversationId) -> Option<usize> {
        self.hands.iter().find(|(_, hand)| hand.seats.contains_key(&conversation)).map(|(&engine, _)| engine)
    }

    /// The next change, if one is due.
    pub fn deal(&mut self, may_start: bool) -> Option<Deal> {
        let deal = may_start.then(|| self.start()).flatten().or_else(|| self.relieve())?;
        let seat = Seat { group: self.group_of[deal.conversation], drawn: 0 };
        self.hands.get_mut(&deal.to)?.seats.insert(deal.conversation, seat);
        Some(deal)
    }

    /// Goes on with a group that has begun, or gives the next to the emptiest engine that is ready.
    fn start(&mut self) -> Option<Deal> {
        if self.hands.values().map(|hand| hand.seats.len()).sum::<usize>() >= self.caps.in_all {
            return None;
        }
        let (alone, more) = (self.engines() == 1, !self.queue.is_empty());
        let (&to, hand) = (self.hands.iter_mut())
            .filter(|(_, hand)| hand.seats.len() < self.caps.on_each)
            .filter(|(_, hand)| {
                !hand.promised.is_empty() || more && (alone || hand.waiting_groups() < WAITING_GROUPS)
            })
            .min_by_key(|(_, hand)| (hand.promised.is_empty(), hand.seats.len()))?;
        if hand.promised.is_empty() {
            hand.promised = self.queue.pop_front()?;
        }
        Some(Deal { conversation: hand.promised.pop_front()?, to, from: None })
    }

    /// Once all is dealt, spreads the conversations that have proved long over the engines.
    fn relieve(&mut self) -> Option<Deal> {
        if !self.queue.is_empty() {
            return None;
        }
        let (&to, fewest) =
            self.hands.iter().map(|(to, hand)| (to, hand.seats.len())).min_by_key(|&(_, seats)| seats)?;
        let crowded = self.hands.iter().filter(|(_, hand)| hand.seats.len() > fewest + 1);
        let (.., conversation, from) = crowded
            .flat_map(|(&from, hand)| {
                hand.seats.iter().map(move |(&id, seat)| (seat.drawn, hand.seats.len(), id, from))
            })
            .filter(|&(drawn, ..)| drawn >= TOKENS_BEFORE_A_MOVE)
            .max_by_key(|&(drawn, seats, ..)| (seats, Reverse(drawn)))?;
        self.hands.get_mut(&from)?.seats.remove(&conversation);
        Some(Deal { conversation, to, from: Some(from) })
    }

    /// Takes note of a step, in which each of these conversations drew a token.
    pub fn stepped(&mut self, engine: usize, conversations: &[ConversationId]) {
        let Some(hand) = self.hands.get_mut(&engine) else { return };
        for conversation in conversations {
            hand.seats.entry(*conversation).and_modify(|seat| seat.drawn += 1);
        }
    }

    /// Forgets a conversation that has begun, and returns the engine that it was on.
    pub fn end(&mut self, conversation: ConversationId) -> Option<usize> {
        if let Some(engine) = self.engine_of(conversation) {
            self.hands.get_mut(&engine)?.seats.remove(&conversation);
            return Some(engine);
        }
        // Its engine failed after its last reply.
        let promised = self.hands.values_mut().map(|hand| &mut hand.promised);
        promised.chain(&mut self.queue).for_each(|members| members.retain(|&id| id != conversation));
        self.queue.retain(|members| !members.is_empty());
        None
    }

    /// Puts what a failed engine held at the head of the queue, in its groups.
    pub fn retire(&mut self, engine: usize) {
        let Some(Hand { seats, promised }) = self.hands.remove(&engine) else { return };
        let mut held: Vec<ConversationId> = seats.into_keys().chain(promised).collect();
        held.sort_unstable();
        for members in held.chunk_by(|&a, &b| self.group_of[a] == self.group_of[b]).rev() {
            self.queue.push_front(members.iter().copied().collect());
        }
    }
}
