package faults

// The soak: every protocol, the backup and the faults at once, for long enough that a slow leak shows.

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

var (
	soakLength = flag.Duration("for", 0, "how long the soak lasts; tests/faults/soak sets it")
	soakPause  = flag.Duration("pause", 50*time.Millisecond, "what each of the soak's clients waits between its steps")
)

const (
	soakShards = 4
	// A fault lasts 3 s at most, so a node that acknowledges nothing for this long is stuck.
	longestSilence = time.Minute
	// A shard's buffers grow with the databases that are moved, up to a bound. This gets them there early.
	ballast = `CREATE TABLE ballast AS
		WITH n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n LIMIT 2000) SELECT randomblob(2000) FROM n`
)

// workload is the clients of one protocol.
type workload struct {
	name string
	access
	writes *ledger
	step   func(*client)
	// Holds the database to what the clients were told.
	reconcile func(context.Context, *pgx.Conn) error
}

func skipUnlessSoaking(t *testing.T) {
	if *soakLength == 0 {
		t.Skip("tests/faults/soak runs this")
	}
}

func TestTheSoakCatchesALeak(t *testing.T) {
	skipUnlessSoaking(t)
	c := startCluster(t, 1)
	stopWatching := c.watch(c.nodes[0], 50*time.Millisecond)
	for range 100 {
		hoarder := client{node: c.nodes[0], access: app}
		defer hoarder.disconnect()
		c.must(hoarder.execute("ATTACH ':memory:' AS hoard; CREATE TABLE hoard.bytes AS SELECT randomblob(400000)"))
		time.Sleep(30 * time.Millisecond)
	}
	if grown := stopWatching().grown(t); !slices.Contains(grown, memory) || !slices.Contains(grown, descriptors) {
		t.Errorf("only %v were seen to grow", grown)
	}
}

func TestASoakLosesNothingAndLeaksNothing(t *testing.T) {
	skipUnlessSoaking(t)
	backup := "file://" + scratch(t)
	random, c := seeded(t), startCluster(t, 3, "--shards", fmt.Sprint(soakShards),
		"--cache-database", "cache", "--jobs-database", "jobs",
		// What has a budget must reach it early, or its filling would look like a leak.
		"--idle-stream-timeout", "10s", "--cache-hot-memory", "256KiB", "--page-memory", "8MiB",
		// So that the backup takes snapshots, and expires them, many times.
		"--backup", backup, "--backup-snapshot-interval", tenths(1), "--backup-retention", tenths(2))
	// A process that starts afresh hides what it had leaked.
	c.spared = c.nodes[0]
	workloads := c.prepareWorkloads()

	var moves, branches atomic.Int64
	stops := []func(){
		c.crowd(1, app, random, paced(10*time.Second, mover(&moves, soakShards, "app", "notes", "cache", "jobs"))),
		c.crowd(1, app, random, paced(20*time.Second, brancher(&branches))),
	}
	for _, one := range workloads {
		stops = append(stops, c.crowd(1, one.access, random, paced(*soakPause, one.step)))
	}
	began, stopWatching := time.Now(), c.watch(c.spared, time.Second)
	c.torment(slices.Concat(endings, disturbances), *soakLength, random)
	usage := stopWatching()
	c.torment([]fault{blackout}, time.Second, random)
	ended := time.Now()
	for _, stop := range stops {
		stop()
	}

	t.Logf("%d moves and %d branches in %.0f s", moves.Load(), branches.Load(), ended.Sub(began).Seconds())
	if moves.Load() == 0 || branches.Load() == 0 {
		t.Error("too little was moved or branched to show anything")
	}
	t.Logf("the backup has %d gaps", c.logged("has a gap"))
	for _, one := range workloads {
		counts, silence := one.writes.counts(), one.writes.silence(ended)
		t.Logf("%s: %v done, refused and unknown; a node was silent for up to %.1f s", one.name, counts, silence.Seconds())
		if counts[committed] < 100 || len(one.writes.lastCommit) < len(c.nodes) || silence > longestSilence {
			t.Errorf("%s was not served throughout", one.name)
		}
	}
	if grown := usage.grown(t); len(grown) > 0 {
		t.Errorf("on %s, these did not stay flat: %v", c.spared.name, grown)
	}
	for _, n := range c.nodes {
		c.reconcile(n, workloads)
	}
	c.run(os.Getenv("DOLERITE"), "verify", "--backup", backup, "--server", "http://"+c.nodes[0].host+":8433")
	c.reconcile(c.restore(backup), workloads)
	t.Logf("checked each node and the restored backup; the servers used %.2f cores", childrenTime().Seconds()/time.Since(began).Seconds())
}

func tenths(count time.Duration) string {
	return fmt.Sprintf("%dms", (*soakLength * count / 10).Milliseconds())
}

func (c *cluster) prepareWorkloads() []workload {
	books, notes, cache, jobs := &bank{t: c.t}, &notes{t: c.t}, &cache{t: c.t}, &jobs{t: c.t}
	toNotes, toCache, toJobs := access{database: "notes"}, access{database: "cache"}, access{database: "jobs"}
	c.execute(app, bankSchema(100)+"; COMMIT; CREATE DATABASE notes; CREATE DATABASE cache; CREATE DATABASE jobs")
	c.execute(toNotes, notesSchema)
	for _, statement := range jobsSchema {
		c.execute(toJobs, statement)
	}
	for _, to := range []access{app, toNotes, toCache, toJobs} {
		c.execute(to, ballast)
	}
	return []workload{
		{"PostgreSQL", app, &books.ledger, books.step, books.reconcile},
		{"Hrana", toNotes, &notes.ledger, notes.step, notes.reconcile},
		{"Redis", toCache, &cache.ledger, cache.step, cache.reconcile},
		{"Bedrock's CreateJob", toJobs, &jobs.created, jobs.create, jobs.reconcileCreated},
		{"Bedrock's FinishJob", toJobs, &jobs.finished, jobs.work, jobs.reconcileFinished},
	}
}

// paced waits after each step, and often connects anew, since a leak is most likely to be by connection.
func paced(pause time.Duration, step func(*client)) func(*client) {
	return func(one *client) {
		step(one)
		if one.random.IntN(20) == 0 {
			one.disconnect()
		}
		time.Sleep(pause)
	}
}

func brancher(branches *atomic.Int64) func(*client) {
	return func(one *client) {
		if one.execute(fmt.Sprintf("DROP DATABASE IF EXISTS b%d; CREATE DATABASE b%[1]d FROM notes", one.number)) == nil {
			branches.Add(1)
		}
	}
}

func (c *cluster) reconcile(n *node, workloads []workload) {
	for _, one := range workloads {
		c.use(n, one.access, func(ctx context.Context, conn *pgx.Conn) error {
			if err := one.reconcile(ctx, conn); err != nil {
				c.t.Errorf("%s, in %s: %v", one.name, filepath.Base(n.data), err)
			}
			return nil
		})
	}
}

// restore stops the cluster, and serves its backup in the first node's place.
func (c *cluster) restore(backup string) *node {
	for _, n := range c.nodes {
		c.end(n, syscall.SIGKILL)
	}
	n := c.nodes[0]
	n.data = filepath.Join(filepath.Dir(n.data), "restored")
	c.run(os.Getenv("DOLERITE"), "restore", "--from", backup, "--data", n.data)
	c.serve(n)
	c.eventually("the restored folder is served", n.isHealthy)
	return n
}

// childrenTime is the CPU time of the processes that have ended.
func childrenTime() time.Duration {
	var used syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_CHILDREN, &used)
	return time.Duration(used.Utime.Nano() + used.Stime.Nano())
}
