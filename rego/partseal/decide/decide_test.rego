package partseal.decide_test

import data.partseal.decide

holding(attributes) := {"known": true, "attributes": attributes}

needs(attribute) := [[[[attribute, 1]], []]]

public := {
	"declarations": ["photo"], "undeclared": [], "confidentiality": "public", "compliance": [], "filters": [],
	"senders": [], "nodes": [], "readers": [], "regions": {}, "purposes": null,
	"no_cache": false, "end_to_end": false, "own_readers": false,
	"signed": false, "every_access": false, "sealed": false,
	"derived": false, "every_reader": [], "inherited": [], "inherited_readers": [], "inherited_own_readers": false,
}

usual := {
	"label": public, "sender": holding([]), "nodes": [holding([])], "recipient": holding([]),
	"purpose": null, "urgency": null, "transform": null,
	"blocked": false, "echo": false, "forwarded": false, "oversize": false,
}

job := {
	"recipient": holding(["id:shrinker", "attested:tee"]),
	"transform": {"operation": "resize", "produces": ["image/png"], "took": ["image/png"]},
}

decided(changes) := found.decision if {
	given := object.union(usual, changes) # regal ignore:external-reference
	found := decide.result with input as given # regal ignore:external-reference,with-outside-test-context
}

test_an_origin_of_a_derived_part_needs_only_what_every_reader_does if {
	label := {"derived": true, "confidentiality": "high", "inherited_readers": needs("id:origin")}
	direct := {"label": label, "nodes": [], "recipient": holding(["id:origin"])}
	decided(direct).outcome == "readable"
	decided(object.union(direct, {"label": {"every_reader": needs("clearance:low")}})).outcome == "denied"
	decided(object.union(direct, {"recipient": holding(["clearance:high"])})).outcome == "denied"
}

test_a_public_part_is_readable if decided({}).outcome == "readable"

test_each_rule_denies_by_itself[rule] if {
	some rule, changes in {
		"part.undeclared": {"label": {"undeclared": ["a/b"]}},
		"principal.unknown": {"nodes": [{"known": false, "attributes": []}]},
		"sender.not-allowed": {"label": {"senders": needs("a:1")}},
		"purpose.not-allowed": {"label": {"purposes": ["treatment"]}},
		"node.not-allowed": {"label": {"nodes": needs("a:1")}},
		"node.not-certified": {"label": {"confidentiality": "high"}, "recipient": holding(["clearance:high"])},
		"node.caches": {"label": {"no_cache": true}, "recipient": holding(["caches:true"])},
		"reader.not-allowed": {"label": {"end_to_end": true}, "forwarded": true},
		"content.blocked": {"blocked": true},
		"part.too-large": {"oversize": true},
		"team.no-marketing": {"purpose": "marketing"},
	}
	object.remove(decided(changes), {"obligations"}) == {"outcome": "denied", "rules": {rule}, "regions": set()}
}

test_a_relay_that_is_no_reader_counts_as_a_node if {
	relay := {"nodes": [], "recipient": holding(["relays:true"]), "label": {"readers": needs("a:1")}}
	decided(relay).outcome == "sealed"
	decided(object.union(relay, {"label": {"nodes": needs("b:1")}})).rules == {"node.not-allowed"}
}

test_an_echo_waives_only_the_sender_and_reader_rules if {
	guarded := {"senders": needs("a:1"), "readers": needs("a:1"), "nodes": needs("a:1")}
	decided({"echo": true, "label": guarded}).rules == {"node.not-allowed"}
}

test_a_transformer_does_its_one_job if decided(job).obligations == {"permit", "retain-none"}

test_any_other_job_is_not_permitted[name] if {
	some name, changes in {
		"operation": {"transform": {"operation": "crop"}},
		"output": {"transform": {"produces": ["image/jpeg"]}},
		"declaration": {"label": {"declarations": ["photo", "scan"]}},
		"end to end": {"label": {"end_to_end": true}},
		"own readers": {"label": {"own_readers": true}},
		"clearance": {"label": {"confidentiality": "low"}},
		"attestation": {"recipient": holding(["id:shrinker"])},
		"no transformer": {"recipient": holding(["attested:tee"])},
	}
	decided(object.union(job, changes)).rules == {"transform.not-permitted"}
}

test_only_listed_senders_are_urgent if {
	decided({"urgency": "high", "sender": holding(["role:pager"])}).obligations == {"urgent"}
	count(decided({"urgency": "high"}).obligations) == 0
}

test_a_missing_field_gets_no_decision[field] if {
	some field, _ in usual
	given := object.remove(usual, {field})
	not decide.result with input as given
}
