//! One user of a device at a time. Unlike a mutex's guard, a turn can be kept between two calls.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

#[derive(Default)]
pub struct Turns {
    is_taken: Mutex<bool>,
    released: Condvar,
}

pub struct Turn(Arc<Turns>);

impl Turns {
    pub fn take(self: &Arc<Self>) -> Turn {
        let is_taken = self.is_taken.lock().unwrap_or_else(PoisonError::into_inner);
        *self.released.wait_while(is_taken, |is_taken| *is_taken).unwrap_or_else(PoisonError::into_inner) =
            true;
        Turn(self.clone())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *self.0.is_taken.lock().unwrap_or_else(PoisonError::into_inner) = false;
        self.0.released.notify_one();
    }
}
