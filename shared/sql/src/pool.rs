//! A pool of idle sessions.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::{Database, Result, Session};

const MAX_IDLE_SESSIONS: usize = 32;

#[derive(Default)]
pub(crate) struct SessionPool {
    /// Each session with its shard, least recently used first.
    idle_sessions: Mutex<VecDeque<(String, Box<dyn Session>)>>,
}

impl SessionPool {
    /// Returns a usable idle session of `shard`, or else connects to `database`.
    pub async fn acquire(&self, database: &dyn Database, shard: &str) -> Result<Box<dyn Session>> {
        while let Some(mut session) = self.take_idle_session(shard) {
            if session.is_usable().await {
                return Ok(session);
            }
        }
        database.connect(shard).await
    }

    /// `session` must be outside a transaction. Drop a session whose state is unknown instead.
    pub fn release(&self, shard: &str, session: Box<dyn Session>) {
        let mut idle_sessions = self.idle_sessions.lock();
        idle_sessions.push_back((shard.to_owned(), session));
        let evicted = (idle_sessions.len() > MAX_IDLE_SESSIONS).then(|| idle_sessions.pop_front());
        // Closing a database file can be slow, so it happens outside the lock.
        drop(idle_sessions);
        drop(evicted);
    }

    fn take_idle_session(&self, shard: &str) -> Option<Box<dyn Session>> {
        let mut idle_sessions = self.idle_sessions.lock();
        let index = idle_sessions.iter().rposition(|(session_shard, _)| session_shard == shard)?;
        idle_sessions.remove(index).map(|(_, session)| session)
    }
}
