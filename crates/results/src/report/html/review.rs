//! The page on which a reviewer reads trials and gives verdicts.

use ibb_files::digest::sha256_hex;
use serde_json::json;

use super::{data_element, document};
use crate::report::review_sheet::ReviewSheet;

const STYLE: &str = concat!(include_str!("page.css"), include_str!("review.css"));
const SCRIPT: &str = concat!(include_str!("dom.js"), include_str!("review.js"));

impl ReviewSheet {
    pub fn html(&self) -> String {
        // The browser keeps a reviewer's work under this id, apart from that on any other sheet.
        let ids: String = self.trials.iter().map(|trial| trial.transcript_id.as_str()).collect();
        let sheet = json!({ "id": sha256_hex(ids.as_bytes()), "trials": self.trials });
        let without_script = "This page needs JavaScript. The same trials can be had as a CSV sheet.";
        document("Review", STYLE, without_script, &data_element("sheet", &sheet), SCRIPT)
    }
}
